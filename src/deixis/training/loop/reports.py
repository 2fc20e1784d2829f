"""A run's reports: TensorBoard events, curves, and sample predictions."""

import math
from contextlib import suppress
from itertools import chain, islice, zip_longest

from PIL import Image, ImageOps

from deixis.core.errors import PromptError, import_extra
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.media.images import read_image
from deixis.predict.model import Model
from deixis.training.data.sources import TrainingData
from deixis.training.loop.run_directory import Progress, RunDirectory

_SAMPLE_COUNT, _COLUMNS, _CELL_SIZE = 6, 3, (560, 460)


class RunReporter:
    def __init__(self, directory: RunDirectory, first_step: int) -> None:
        self._directory = directory
        self._figure = import_extra("matplotlib.figure", "train").Figure
        import_extra("tensorboard", "train")
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(directory.path / "tensorboard"), purge_step=first_step + 1)

    def log_scalars(self, group: str, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()

    def draw_curves(self, progress: Progress) -> None:
        figure = self._figure(figsize=(11, 4), layout="constrained")
        scores = [{"step": x["step"], **x["figures"]} for x in progress.validations]
        panels = {"Training loss": progress.losses, "Validation": scores}
        for axes, (title, rows) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for name in dict.fromkeys(name for row in rows for name in row if name != "step"):
                points = [(row["step"], row[name]) for row in rows if name in row]
                axes.plot(*zip(*points, strict=True), ".-" if rows is scores else "-", label=name)
            axes.set(title=title, xlabel="step", yscale="linear" if rows is scores else "log")
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(fontsize="small")
        with self._directory.write_file("curves.png") as path:
            figure.savefig(path, dpi=100)

    def draw_samples(self, model: Model, data: TrainingData) -> None:
        """The best model's predictions at its thresholds, on the same few images each time."""
        candidates = [
            [(dataset, x) for x in dataset.samples[:: math.ceil(len(dataset) / _SAMPLE_COUNT)]]
            for dataset in data.validation
        ]
        selected = list(islice(filter(None, chain(*zip_longest(*candidates))), _SAMPLE_COUNT))
        columns, (width, height) = min(_COLUMNS, len(selected)), _CELL_SIZE
        size = (columns * width, math.ceil(len(selected) / columns) * height)
        sheet = Image.new("RGB", size, "white")
        for index, (dataset, sample) in enumerate(selected):
            drawing = ImageOps.contain(
                _draw_predictions(model, dataset, sample), (width - 8, height - 8)
            )
            sheet.paste(drawing, (index % columns * width + 4, index // columns * height + 4))
        with self._directory.write_file("samples.jpg") as path:
            sheet.save(path, quality=90)


def _draw_predictions(model: Model, dataset: Dataset, sample: Sample) -> Image.Image:
    image, text = read_image(sample.require_image()), sample.caption
    image = ImageOps.contain(
        image, _CELL_SIZE
    )  # first, so that labels are drawn at a readable size
    if text is None:
        labels = None if model.classes or model.labels else dataset.class_names
        return model.detect(image, labels).draw(image)
    with suppress(PromptError):  # a word that is not in the vocabulary
        if dataset.task == "ground":
            phrases = [list(phrase.spans) for phrase in sample.phrases]
            return model.ground(image, text, phrases or None).draw(image)
        return (model.ask if dataset.task == "ask" else model.refer)(image, text).draw(image)
    return image
