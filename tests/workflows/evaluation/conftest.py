import pytest

from tests.workflows.evaluation.fakes import write_coco


@pytest.fixture
def annotations(tmp_path):
    return write_coco(tmp_path / "data")
