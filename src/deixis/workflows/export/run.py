"""`deixis.export`."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from deixis.backends.onnx_session import import_onnxruntime
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats import hub_export
from deixis.checkpoints.formats.export_manifest import (
    EXPORT_FILES,
    FORMAT_KEY,
    MANIFEST_FILE,
    README_FILE,
    SCRIPT_FILE,
    is_export,
)
from deixis.checkpoints.sidecar_files import read_json
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.arguments import diagnose_arguments
from deixis.core.atomic_write import stage_directory
from deixis.core.errors import ExportError, import_extra
from deixis.core.prompt import Labels, Prompt
from deixis.media.images import ImageLike, read_image
from deixis.media.sources import find_images
from deixis.predict.model import Model
from deixis.predict.onnx_model import ExportedModel
from deixis.predict.options import SIZES
from deixis.workflows.export.onnx_export import write_onnx_export
from deixis.workflows.export.parity_check import ParityResult

# Each format's ownership check and file names.
_FORMATS = {"onnx": (is_export, EXPORT_FILES), "hub": (hub_export.is_hub_export, hub_export.FILES)}


@dataclass(frozen=True)
class Export:
    folder: Path
    files: dict[str, int]  # sizes in bytes
    checks: list[ParityResult]  # empty for the Hub layout, which has the same tensors

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"folder": str(self.folder)}


@diagnose_arguments
def export(
    model: Model | str | os.PathLike[str],
    output: str | os.PathLike[str],
    labels: Labels | None = None,
    *,
    size: int | str | tuple[int, int] | None = None,
    images: Iterable[ImageLike] | str | os.PathLike[str] = (),
    format: str = "onnx",
    architecture: str | None = None,
    overwrite: bool = False,
    on_check: Callable[[ParityResult], object] | None = None,
) -> Export:
    """Write `model` into the directory `output`, as ONNX graphs or, for transformers, as "hub".

    `labels` are embedded in the graph, and the text encoder is left out. `size` fixes the input
    at (width, height), or at a square. The graphs are compared with PyTorch, also on `images`, and
    nothing is written unless they match. `on_check` receives each result.
    """
    directory, fixed_size = Path(output).expanduser(), _parse_fixed_size(size)
    if format not in _FORMATS:
        raise ExportError(f"format must be onnx or hub, got {format!r}.")
    prompt, images = None if labels is None else Prompt.parse(labels), _list_images(images)
    if format == "onnx":
        import_extra("onnx", "onnx")
        import_onnxruntime()
    elif prompt or fixed_size or images:
        raise ExportError("labels, size and images apply to the onnx format only.")
    is_same_format, file_names = _FORMATS[format]

    def is_replaceable(directory: Path) -> bool:
        if is_same_format(directory) and not overwrite:
            raise ExportError(
                f"{directory} contains an earlier export. Choose another directory, or replace it "
                "with overwrite=True (--overwrite on the command line)."
            )
        if is_same_format(directory) and format == "onnx":
            _protect_user_files(directory)
        return is_same_format(directory)

    checks: list[ParityResult] = []
    with (
        stage_directory(
            directory, ExportError, is_managed=is_replaceable, obsolete_names=file_names
        ) as staging_directory,
        torch.inference_mode(False),  # it would select kernels that cannot be traced
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        checkpoint = _open_checkpoint(model, architecture)
        if format == "hub":
            hub_export.write_hub_directory(checkpoint, staging_directory)
        else:
            for check in write_onnx_export(
                checkpoint, prompt, fixed_size, images, staging_directory
            ):
                checks.append(check)
                if on_check:
                    on_check(check)
        sizes = {path.name: path.stat().st_size for path in sorted(staging_directory.iterdir())}
    return Export(directory, sizes, checks)


def _protect_user_files(directory: Path) -> None:
    """An export of format 1 has no script or README, so those in it are the user's."""
    if read_json(directory / MANIFEST_FILE).get(FORMAT_KEY) == 1:
        for path in (directory / SCRIPT_FILE, directory / README_FILE):
            if path.exists():
                raise ExportError(f"{path} is not part of the earlier export. Move it first.")


def _parse_fixed_size(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    sides: Any = size
    if isinstance(size, str) and re.fullmatch(r"\d{1,9}([xX×]\d{1,9})?", size):
        sides = [int(side) for side in re.split("[xX×]", size)]
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if len(sides) not in (1, 2) or not all(isinstance(x, Integral) and x in SIZES for x in sides):
        raise ExportError(
            f"size must be a width and a height such as 1333x800, or the side of a square, "
            f"from {SIZES[0]} to {SIZES[-1]} pixels, got {size!r}."
        )
    return int(sides[0]), int(sides[-1])


def _list_images(images: Iterable[ImageLike] | str | os.PathLike[str]) -> list[ImageLike]:
    """Read each image once, so that an unreadable file is reported before tracing starts."""
    is_single = not isinstance(images, Iterable) or isinstance(images, str | bytes)
    sources: list[Any] = []
    for image in [images] if is_single or getattr(images, "ndim", 4) < 4 else images:  # type: ignore[union-attr]
        sources += find_images([image]) if isinstance(image, str | os.PathLike) else [image]
    for source in sources:
        read_image(source)
    return sources


def _open_checkpoint(model: Model | str | os.PathLike[str], architecture: str | None) -> Checkpoint:
    if isinstance(model, Model) and not isinstance(model, ExportedModel):
        return model.checkpoint
    if isinstance(model, Model) or is_export(Path(model).expanduser()):
        name = model.name if isinstance(model, Model) else os.fspath(model)
        raise ExportError(f"{name} is an export already. Name the model that it was made from.")
    return open_checkpoint(model, architecture)
