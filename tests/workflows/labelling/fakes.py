"""A detector that is right by construction, and images and videos for it."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from deixis.core.detections import Detections
from deixis.core.masks import Rle
from deixis.core.prompt import Prompt
from deixis.predict.model import Model
from tests import tiny

COLOURS = ["red", "green", "blue"]


def create_detections(rows, size=(100, 100)):
    """From rows of label id, score and box."""
    ids = np.array([row[0] for row in rows], np.int64)
    boxes = np.array([row[2] for row in rows], np.float32).reshape(-1, 4)
    scores = np.array([row[1] for row in rows], np.float32)
    return Detections(boxes, [str(i) for i in ids], ids, size, scores)


class PatchSearch:
    """Finds each patch of red, green or blue. Its score is the patch's brightness."""

    panoptic = False

    def __init__(self, labels, threshold, masks):
        self.prompt, self.masks = Prompt.parse(labels or COLOURS), masks
        self.thresholds = self.prompt.resolve_thresholds(threshold, 0.6)

    def begin(self, images):
        return lambda: self.run(images)

    def run(self, images):
        return [self._find_patches(image) for image in images]

    def _find_patches(self, image):
        pixels, rows, regions = np.asarray(image.resized), [], []
        scale = np.tile(np.divide(image.size, image.resized.size), 2)
        for label_id, text in enumerate(self.prompt.texts):
            channel = pixels[..., COLOURS.index(text.lower())]
            patches, _ = ndimage.label(channel > 100)
            for number, (ys, xs) in enumerate(ndimage.find_objects(patches), 1):
                score = np.median(channel[patches == number]) / 255
                if score >= self.thresholds[label_id]:
                    rows.append((label_id, score, scale * [xs.start, ys.start, xs.stop, ys.stop]))
                    mask = Image.fromarray(patches == number).resize(image.size)
                    regions.append(Rle.encode(np.asarray(mask)))
        detections = create_detections(rows, image.size)
        labels = [self.prompt.names[i] for i in detections.label_ids]
        regions = regions if self.masks else None
        detections = replace(detections, labels=labels, regions=regions, source=image.source)
        return detections[np.argsort(-detections.scores, kind="stable")]


class PatchModel(Model):
    def __init__(self):
        super().__init__(tiny.checkpoint("detr"), torch.device("cpu"), "float32")
        self.classes, self.tasks = None, self.tasks | {"segment"}

    def _encode_prompt(self, labels, threshold, masks, panoptic, ranked):
        return PatchSearch(labels, threshold, bool(masks))


def draw_patches(patches=(), size=(128, 96)):
    """Patches are pairs of a colour and a box."""
    image = Image.new("RGB", size)
    for colour, (x1, y1, x2, y2) in patches:
        fill = "lime" if colour == "green" else colour  # Pillow's green has half brightness
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill)
    return image


def save_patches(path, patches=(), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_patches(patches).save(path, **options)
    return path


def write_video(
    path, images, rate=10, ticks=None, display=None, options=None, aspect=None, tags=()
):
    """`ticks` are the frames' times in units of 1/rate. `display` is degrees and mirroring."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        container.metadata.update(tags)
        stream = container.add_stream("h264", rate, {"crf": "8", "preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = images[0].size
        if display:
            stream.set_display_rotation(display[0], hflip=display[1])
        if aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        for image, tick in zip(images, ticks or range(len(images)), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def get_moving_patches(index):
    """Nothing for four frames. Then red moves right, hidden in frame 12, and blue moves left."""
    red = [("red", (4 * index - 10, 10, 4 * index + 14, 34))] * (index >= 4 and index != 12)
    blue = [("blue", (130 - 4 * index, 56, 150 - 4 * index, 84))] * (index >= 8)
    return red + blue


def read_tree(directory):
    """Every visible file's bytes, by name."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
