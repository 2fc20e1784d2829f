"""Runs the `sh` and `python` blocks of each page in order, in a directory with the examples.

A block that follows `<!-- not run: REASON -->` is excluded.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(
    r"(<!-- not run: .+? -->\s*)?^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL
)
ONNX_USAGE = re.compile(r"deixis[ .]export|onnx")
SHELL_SYNTAX = re.compile(r"[|&;<>*$`]")


def read_runnable_blocks(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [(language, code) for exclusion, language, code in blocks if not exclusion]


def run_shell_block(code, cli):
    """Plain `deixis` commands run in this process, which saves importing torch for each."""
    lines = [line for line in code.replace("\\\n", " ").splitlines() if line.strip()]
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'|#.*", "", code)
    if SHELL_SYNTAX.search(unquoted) or not all(line.startswith("deixis ") for line in lines):
        result = subprocess.run(["bash", "-euc", code], capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, f"{code}\n{result.stderr}"
        return
    for line in lines:
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.code == 0, f"{line}\n{result.err}"


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if read_runnable_blocks(page)
]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "__main__"}
    for language, code in read_runnable_blocks(page):
        if ONNX_USAGE.search(code):
            pytest.importorskip("onnxruntime")
        if language == "sh":
            run_shell_block(code, cli)
        else:
            exec(compile(code, str(page), "exec"), namespace)
