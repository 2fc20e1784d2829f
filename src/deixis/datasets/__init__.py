"""Reading and writing labelled datasets. Nothing here imports torch."""

from deixis.datasets.dataset import Dataset, Problem, Task
from deixis.datasets.files import parse_source_id, read_json
from deixis.datasets.loader import open_dataset

__all__ = ["Dataset", "Problem", "Task", "open_dataset", "parse_source_id", "read_json"]
