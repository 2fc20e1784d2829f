"""Conversion of a record's shapes to the pixels of the EXIF-oriented image."""

from deixis.datasets.dataset import Problem
from deixis.datasets.parsing.geometry import apply_orientation, scale_shape
from deixis.datasets.parsing.records import CoordinateFrame, Record, Shape, Size
from deixis.media.images import ImageInfo

EDGE_TOLERANCE = 2  # pixels by which rounding and one-based coordinates may exceed the image


def orient_shapes(record: Record, image: ImageInfo | None, problems: list[Problem]) -> list[Shape]:
    """Return the shapes in oriented pixels, and append to `problems` if their frame is unclear."""
    shapes, size = record.shapes, record.size
    if image and size and size not in (image.size, image.stored_size):
        sizes = "recorded as {}×{} but is {}×{}".format(*size, *image.size)
        outcome = "" if record.is_normalized else "; its boxes are used as written"
        cause = f"{record.name} is {sizes}{outcome}"
        problems.append(record.create_problem(cause, is_error=bool(shapes and outcome)))
        size = None
    if record.is_normalized and (scale := size or (image and image.size)):
        shapes = [scale_shape(shape, *scale) for shape in shapes]
    if image is None or image.orientation == 1 or not shapes:
        return shapes
    if record.frame is CoordinateFrame.ORIENTED:
        ratio = image.size[0] / size[0] if size else 1
        return [scale_shape(s, ratio, 1 / ratio) if s.scales_with_size else s for s in shapes]
    if size != image.stored_size and (size or record.frame is CoordinateFrame.DISPLAYED):
        return shapes
    fits_stored, fits_oriented = (
        _do_shapes_fit(shapes, s) for s in (image.stored_size, image.size)
    )
    subject = f"{record.name} has EXIF orientation {image.orientation}"
    if fits_oriented and not fits_stored:
        if size:
            cause = f"{subject} and is recorded with its stored size, which its boxes exceed"
            problems.append(record.create_problem(f"{cause}; they are read as upright", False))
        return shapes
    if image.size != image.stored_size and (size or (fits_stored and not fits_oriented)):
        return [apply_orientation(shape, image) for shape in shapes]
    if record.frame is CoordinateFrame.UNKNOWN:
        cause = (
            f"{subject}, and neither its recorded size nor its boxes show whether they were drawn "
            "before or after the rotation; they are taken as upright. If they were drawn on the "
            "stored pixels, remove the tag; otherwise apply it to the pixels"
        )
        problems.append(record.create_problem(cause))
    return shapes


def _do_shapes_fit(shapes: list[Shape], size: Size) -> bool:
    max_x, max_y = size[0] + EDGE_TOLERANCE, size[1] + EDGE_TOLERANCE
    return all(x + w <= max_x and y + h <= max_y for x, y, w, h in (s.box for s in shapes))
