"""Conversion of decoded pixels to 8-bit sRGB: bit depth, ICC profiles and transparency."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MIN_GRAY_LEVELS = 64  # a deep single-band image that would span fewer is contrast-stretched
_MAX_DEFECTIVE_FRACTION = 0.05  # of pixels that are 0 or saturated, to be excluded from the range


def convert_array(source: Any, channels_last: bool = False) -> Image.Image:
    """An 8-bit image from an array or a tensor."""
    if hasattr(source, "is_floating_point"):  # a tensor; NumPy has no bfloat16
        source = (source.float() if source.is_floating_point() else source).detach().cpu().numpy()
    if not isinstance(source, np.ndarray):
        raise ValueError("expected a path, bytes, a PIL image, an array or a tensor")
    array = source[0] if source.ndim == 4 and len(source) == 1 else source
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and not channels_last and array.shape[2] != 3:
        first, last = array.shape[0], array.shape[2]
        if first == 3 or (first in (1, 4) and last > 4):
            array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] > 4 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"expected numbers shaped [H, W], [H, W, C] or [C, H, W], "
            f"got {source.dtype} {list(source.shape)}"
        )
    if array.dtype != np.uint8:
        color_count = 3 if array.shape[2] > 2 else 1  # alpha has a separate range
        color, alpha = np.split(array, [color_count], axis=2)
        bands = [_quantize_gray(color) if color_count == 1 else _quantize_values(color)]
        array = np.concatenate(bands + ([_quantize_values(alpha)] if alpha.size else []), axis=2)
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """8-bit sRGB, composited on white. Returns `image` itself if it needs no conversion."""
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_quantize_measurements(np.asarray(image))).convert("RGB")
    alpha = None
    color_mode = {"LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    profile = image.info.get("icc_profile")
    transform = _build_transform(profile, color_mode) if isinstance(profile, bytes) else None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if transform:
        image = transform.apply(image if image.mode == color_mode else image.convert(color_mode))
        image.info.clear()
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=alpha)
    return background


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if `profile` is equivalent to sRGB, or is invalid: viewers ignore such a profile."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share the transform
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(grid).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).mean() > 0.5 else None


def _infer_white_level(values: NDArray[Any]) -> int:
    """The maximum of the smallest conventional range that contains `values`."""
    low, high = float(values.min()), float(values.max())
    # Floats from 0 to 1 overshoot slightly after bicubic resampling.
    if values.dtype.kind in "bf" and low > -0.25 and high < 1.5:
        return 1
    if low >= 0 and high < 2**16:
        return next(1 << bits for bits in _SENSOR_BIT_DEPTHS if high < 1 << bits) - 1
    raise ValueError(
        f"its values range from {low:g} to {high:g}; expected 0 to 1, 0 to 255 or 0 to 65535 "
        "(`model.raw` takes pixels that are already normalised)"
    )


def _scale_to_uint8(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (values.astype(np.float32) - black) * (255 / (white - black or 1))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _quantize_values(values: NDArray[Any]) -> NDArray[np.uint8]:
    return _scale_to_uint8(values, 0, _infer_white_level(values))


def _quantize_gray(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Stretches a narrow range, as thermal and scientific viewers do."""
    white = _infer_white_level(values)
    quantized = _scale_to_uint8(values, 0, white)
    valid = values[(values > 0) & (values < white)]
    if valid.size < values.size * (1 - _MAX_DEFECTIVE_FRACTION):
        valid = values
    low, high = float(valid.min()), float(valid.max())
    if not 0 < (high - low) * 255 / white < _MIN_GRAY_LEVELS:
        return quantized
    tolerance = 0.5 if values.dtype.kind in "iu" else white / 255 / 16
    is_lossless = np.abs(quantized * (white / 255) - values).max() <= tolerance
    return quantized if is_lossless else _scale_to_uint8(values, low, high)


def _quantize_measurements(values: NDArray[Any]) -> NDArray[np.uint8]:
    """A file's single band may be signed or contain NaN: temperatures, depths or elevations."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        raise ValueError("all its values are NaN or infinite")
    values = np.where(is_finite, values, values[is_finite].min())
    try:
        return _quantize_gray(values)
    except ValueError:
        return _scale_to_uint8(values, float(values.min()), float(values.max()))
