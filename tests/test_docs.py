import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_papers_page_points_at_real_code():
    places = re.findall(r"(?:`(\w+)` in )?`([\w/]+\.py)`", (ROOT / "docs/papers.md").read_text())
    assert len(places) > 30
    for name, file in places:
        assert name in (ROOT / "src/deixis" / file).read_text("utf-8"), (name, file)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(
        r"^python3 .*pytest.*$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert command in (ROOT / ".ci/run").read_text().splitlines()
