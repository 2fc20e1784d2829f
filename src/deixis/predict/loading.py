"""`deixis.load`."""

import os
from pathlib import Path
from typing import Any, Literal, overload

from deixis.backends.devices import PRECISIONS, choose_device, choose_precision
from deixis.backends.onnx_session import check_runtime
from deixis.checkpoints.catalogue import CATALOGUE
from deixis.checkpoints.formats.export_manifest import is_export, read_manifest
from deixis.checkpoints.formats.sam import create_not_detector_error
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.arguments import diagnose_arguments
from deixis.core.errors import CheckpointError, DeixisError, NotDetectorError
from deixis.predict.engine import Engine
from deixis.predict.model import Model
from deixis.predict.onnx_model import ExportedModel
from deixis.predict.segmentation.segmenter import Segmenter, load_segmenter

type ModelLike = Model | str | os.PathLike[str]
SegmenterName = Literal["sam2.1-tiny", "sam2.1-small", "sam2.1-base-plus", "sam2.1-large"]


@overload
def load(  # type: ignore[overload-overlap]
    model: SegmenterName, device: str = ..., precision: str = ...
) -> Segmenter: ...
@overload
def load(
    model: ModelLike,
    device: str = ...,
    precision: str = ...,
    architecture: str | None = ...,
    *,
    compile: bool = ...,
    runtime: str | None = ...,
) -> Model: ...
@diagnose_arguments
def load(
    model: ModelLike,
    device: str = "auto",
    precision: str = "auto",
    architecture: str | None = None,
    *,
    compile: bool = False,
    runtime: str | None = None,
) -> Model | Segmenter:
    """Load a catalogue name, a Hub id, a directory or a checkpoint file. SAM is a `Segmenter`.

    `device` is auto, cpu, cuda, cuda:N or mps. `precision` is auto, float32, bfloat16, float16
    or int8. `architecture` is the catalogue name that a renamed official DETR file stands for.
    On a CUDA device, `compile` applies torch.compile to each image shape that recurs.
    An ONNX export runs in the `runtime` onnxruntime, which is the default, or openvino.
    A `Model` is returned as it is, or copied if `device`, `precision` or `compile` is given.
    """
    if isinstance(model, Model):
        keeps_engine = (str(device), precision, compile, runtime) == ("auto", "auto", False, None)
        return model if keeps_engine else _convert_model(model, device, precision, compile, runtime)
    name, directory = os.fspath(model), Path(model).expanduser()
    if name and is_export(directory):
        if isinstance(model, str) and name in CATALOGUE:
            raise CheckpointError(
                f"{name} is both a published model and an export here. Write ./{name} for the "
                "export, or rename its directory to use the published model."
            )
        if str(device) not in ("auto", "cpu") or precision not in ("auto", "float32") or compile:
            raise DeixisError(
                f"{name} is an ONNX export, which deixis runs on the CPU in float32. For another "
                "device or precision, or to compile, load the model that it was exported from."
            )
        return ExportedModel(read_manifest(name, directory), directory, check_runtime(runtime))
    if runtime is not None:
        raise DeixisError(f"{name} is not an ONNX export, so it takes no runtime.")
    selected_device = choose_device(device)
    selected_precision = choose_precision(precision, selected_device)
    try:
        checkpoint = open_checkpoint(model, architecture)
    except NotDetectorError:
        if compile:
            raise DeixisError(
                f"compile=True is for detectors, and {name} is a segmenter."
            ) from None
        return load_segmenter(model, selected_device, selected_precision)
    engine = Engine(checkpoint, selected_device, PRECISIONS[selected_precision], compile)
    return Model(checkpoint, selected_device, selected_precision, engine)


def _convert_model(
    model: Model, device: str, precision: str, compile: bool, runtime: str | None
) -> Model:
    is_default = str(device) in ("auto", "cpu") and precision in ("auto", "float32") and not compile
    if isinstance(model, ExportedModel) and is_default and runtime is None:
        return model
    if isinstance(model, ExportedModel) or runtime is not None:
        raise DeixisError(
            "model must be an export's directory to select its runtime, and a loaded export takes "
            "no other device or precision."
        )
    target = choose_device(device)
    precision = choose_precision(precision, target)
    engine = Engine(model.checkpoint, target, PRECISIONS[precision], compile)
    return Model(model.checkpoint, target, precision, engine)


def load_detector(model: ModelLike, *arguments: Any, **options: Any) -> Model:
    """`load`, for the commands that cannot use a segmenter as their model."""
    loaded: Model | Segmenter = load(model, *arguments, **options)
    if isinstance(loaded, Segmenter):
        raise create_not_detector_error(str(model))
    return loaded
