"""Find things in images from words, with DETR, DINO, MDETR and Grounding DINO."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deixis.core.errors import DeixisError

if TYPE_CHECKING:
    from deixis.core.detections import Detections as Detections
    from deixis.core.sample import Sample as Sample
    from deixis.datasets import Dataset as Dataset
    from deixis.datasets import open_dataset as open_dataset
    from deixis.datasets.operations import merge_datasets as merge_datasets
    from deixis.datasets.operations import rename_classes as rename_classes
    from deixis.datasets.operations import select_classes as select_classes
    from deixis.datasets.operations import split_dataset as split_dataset
    from deixis.predict.engine import EncodedImage as EncodedImage
    from deixis.predict.explanation.result import Explanation as Explanation
    from deixis.predict.grounding import Answer as Answer
    from deixis.predict.loading import load as load
    from deixis.predict.model import Model as Model
    from deixis.predict.segmentation.segmenter import Segmenter as Segmenter
    from deixis.predict.tracking import Tracker as Tracker
    from deixis.predict.video import TrackedFrame as TrackedFrame
    from deixis.server.lifecycle import Server as Server
    from deixis.server.lifecycle import serve as serve
    from deixis.training.custom_loop import TrainableNetwork as TrainableNetwork
    from deixis.training.custom_loop import TrainingDataset as TrainingDataset
    from deixis.training.run import Run as Run
    from deixis.training.run import train as train
    from deixis.workflows.conversion import convert as convert
    from deixis.workflows.dataset_check import check as check
    from deixis.workflows.evaluation.comparison import Comparison as Comparison
    from deixis.workflows.evaluation.result import Evaluation as Evaluation
    from deixis.workflows.evaluation.run import evaluate as evaluate
    from deixis.workflows.export.run import Export as Export
    from deixis.workflows.export.run import export as export
    from deixis.workflows.labelling.result import Labelling as Labelling
    from deixis.workflows.labelling.run import label as label
    from deixis.workflows.scenes import scenes as scenes

    __version__: str

# Imported on first use, so that the command line starts without torch.
_MODULE_PATHS = {
    "load": "deixis.predict.loading",
    "Model": "deixis.predict.model",
    "Segmenter": "deixis.predict.segmentation.segmenter",
    "Answer": "deixis.predict.grounding",
    "Detections": "deixis.core.detections",
    "Sample": "deixis.core.sample",
    "Dataset": "deixis.datasets",
    "open_dataset": "deixis.datasets",
    "merge_datasets": "deixis.datasets.operations",
    "rename_classes": "deixis.datasets.operations",
    "select_classes": "deixis.datasets.operations",
    "split_dataset": "deixis.datasets.operations",
    "train": "deixis.training.run",
    "Run": "deixis.training.run",
    "TrainingDataset": "deixis.training.custom_loop",
    "TrainableNetwork": "deixis.training.custom_loop",
    "scenes": "deixis.workflows.scenes",
    "serve": "deixis.server.lifecycle",
    "Server": "deixis.server.lifecycle",
    "Explanation": "deixis.predict.explanation.result",
    "export": "deixis.workflows.export.run",
    "Export": "deixis.workflows.export.run",
    "label": "deixis.workflows.labelling.run",
    "Labelling": "deixis.workflows.labelling.result",
    "Tracker": "deixis.predict.tracking",
    "TrackedFrame": "deixis.predict.video",
    "EncodedImage": "deixis.predict.engine",
    "check": "deixis.workflows.dataset_check",
    "convert": "deixis.workflows.conversion",
    "Comparison": "deixis.workflows.evaluation.comparison",
    "Evaluation": "deixis.workflows.evaluation.result",
    "evaluate": "deixis.workflows.evaluation.run",
}
__all__ = ["DeixisError"]
__all__ += _MODULE_PATHS


def _import_attribute(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("deixis")
    if name not in _MODULE_PATHS:
        raise AttributeError(f"module 'deixis' has no attribute {name!r}")
    return getattr(import_module(_MODULE_PATHS[name]), name)


if not TYPE_CHECKING:  # a type checker would accept any misspelt name
    __getattr__ = _import_attribute


def __dir__() -> list[str]:
    return sorted(__all__)
