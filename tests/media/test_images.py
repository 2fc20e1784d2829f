import io
import os
import struct
import sys
import time
import warnings
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from deixis.core.errors import ImageError
from deixis.media.image_copy import copy_image
from deixis.media.images import probe_image, read_image
from deixis.media.sources import find_images
from tests import tiny

PHOTO = tiny.photo(60, 40)
RGB, GREY = np.asarray(PHOTO), np.asarray(PHOTO.convert("L"))
T = Image.Transpose
# The transposition that a camera stores for each orientation tag.
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def build_png(width, height, depth, colour_type, rows):
    def build_chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n"
        + build_chunk(b"IHDR", header)
        + build_chunk(b"IDAT", data)
        + build_chunk(b"IEND", b"")
    )


def build_rgb_tiff(values, order, deflate):
    data = values.astype(order + "u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: 60, 257: 40, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: 40, 279: len(data)}
    entries = b"".join(struct.pack(order + "HHIHH", tag, 3, 1, x, 0) for tag, x in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + data


def assert_decodes_to(source, expected, tolerance=0.0):
    image = read_image(source)
    assert image.mode == "RGB"
    assert np.abs(np.asarray(image).astype(int) - np.atleast_3d(expected)).mean() <= tolerance


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = PHOTO.transpose(STORED[orientation]) if orientation > 1 else PHOTO
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(
        format, {}
    )
    data = encode_image(stored, format, exif=exif, **options)
    for source in (data, Image.open(io.BytesIO(data)), read_image(data)):
        assert_decodes_to(source, RGB, 1.5)
    assert probe_image(data).size == PHOTO.size


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_read_image_scales_sensor_bit_depths(white):
    grey, rgb = ((x / 255 * white).round().astype(np.uint16) for x in (GREY, RGB))
    for source in (
        grey,
        *(encode_image(Image.fromarray(grey), format) for format in ("PNG", "TIFF")),
    ):
        assert_decodes_to(source, GREY)
    tiffs = [build_rgb_tiff(rgb, order, deflate) for order in "<>" for deflate in (False, True)]
    for source in (
        rgb,
        build_png(60, 40, 16, 2, [row.astype(">u2").tobytes() for row in rgb]),
        *tiffs,
    ):
        assert_decodes_to(source, RGB)


def test_read_image_converts_modes_and_formats():
    assert_decodes_to(encode_image(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY)
    assert_decodes_to(encode_image(PHOTO.convert("L"), "PNG"), GREY)
    assert_decodes_to(encode_image(PHOTO.quantize(), "PNG"), PHOTO.quantize().convert("RGB"))
    assert_decodes_to(encode_image(PHOTO.convert("CMYK"), "JPEG", quality=98), RGB, 2)
    assert_decodes_to(encode_image(PHOTO, "WEBP", lossless=True), RGB)
    assert_decodes_to(encode_image(PHOTO, "AVIF", quality=100, subsampling="4:4:4"), RGB, 2)
    heic = io.BytesIO()
    pillow_heif.from_pillow(PHOTO).save(heic, quality=-1, chroma=444)
    assert_decodes_to(heic.getvalue(), RGB, 2)


@pytest.mark.parametrize("format", ["GIF", "TIFF", "MPO", "WEBP"])
def test_read_image_returns_first_frame(format):
    data = encode_image(PHOTO, format, save_all=True, append_images=[Image.new("RGB", PHOTO.size)])
    assert_decodes_to(data, RGB, 12)


def test_read_image_composites_on_white():
    hidden = np.dstack([RGB, np.zeros_like(GREY)])
    for source in (hidden, hidden / 255, Image.fromarray(hidden).convert("LA")):
        assert_decodes_to(source, 255)
    assert_decodes_to(encode_image(Image.new("P", (4, 4)), "PNG", transparency=0), 255)
    assert_decodes_to(np.full((5, 5, 4), (0, 0, 0, 128), np.uint8), 127)


def test_read_image_accepts_arrays_and_tensors():
    frozen = RGB.copy()
    frozen.flags.writeable = False
    chw = torch.tensor(RGB).permute(2, 0, 1)
    floats = (chw / 255).requires_grad_()
    for source in (RGB[..., ::-1].copy()[..., ::-1], frozen, chw, chw[None], floats, RGB / 255):
        assert_decodes_to(source, RGB)
    for source in (RGB.astype(float), RGB.astype(int), np.asfortranarray(RGB)):
        assert_decodes_to(source, RGB)
    assert_decodes_to(floats.bfloat16(), RGB, 0.5)
    assert_decodes_to(GREY, GREY)
    assert_decodes_to(torch.tensor(GREY)[None], GREY)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode_image(PHOTO, "JPEG")[:-200], "truncated"),
        (encode_image(PHOTO, "PNG")[:-200], "truncated"),
        ("no/such.jpg", "no/such.jpg: No such file"),
        ("https://example.com/a.jpg", "URLs are not fetched"),
        ((RGB / 255 - 0.5) / 0.2, "already normalised"),
        (np.full((5, 5), np.nan), "nan"),
        (np.zeros((2, 5, 5, 3)), r"\[2, 5, 5, 3\]"),
        (np.zeros((0, 5, 3)), r"\[0, 5, 3\]"),
        (None, "a path, bytes"),
        (io.BytesIO(), "a path, bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_image_error_names_cause(source, message):
    with pytest.raises(ImageError, match=message):
        read_image(source)


def test_read_image_rejects_oversized_header():
    start = time.process_time()
    with pytest.raises(ImageError, match=r"limit of [\d,]+ pixels"):
        read_image(build_png(100_000, 100_000, 8, 2, []))
    assert time.process_time() - start < 2  # decoding it would take 30 GB


def test_read_image_decodes_real_files(shared_data):
    directory = shared_data / "image_formats"
    paths = find_images([directory])
    assert len(paths) == 24
    for path in paths:
        pixels = np.asarray(read_image(path))
        assert pixels.std() > 5 and pixels.max() > 100, path
    for orientation in range(2, 9):
        rotated_path = directory / "pillow" / f"hopper_orientation_{orientation}.jpg"
        assert_decodes_to(rotated_path, read_image(directory / "pillow" / "hopper.jpg"), 8)


def build_wide_gamut_profile():
    """sRGB's transfer curve with ProPhoto's primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"rXYZ": (0.798, 0.288, 0), b"gXYZ": (0.135, 0.712, 0), b"bXYZ": (0.031, 0, 0.825)}
    for tag, values in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in values))
    return bytes(profile)


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "Camera maker"
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_read_image_applies_icc_profile_once(format, tmp_path):
    profile = build_wide_gamut_profile()
    stored = ImageCms.profileToProfile(PHOTO, ImageCms.createProfile("sRGB"), io.BytesIO(profile))
    assert np.abs(np.subtract(stored, RGB, dtype=int)).mean() > 8
    options = {"JPEG": {"quality": 99, "subsampling": 0}, "WEBP": {"lossless": True}}
    options = options.get(format, {}) | {"icc_profile": profile, "exif": build_exif(6)}
    data = encode_image(stored.transpose(STORED[6]), format, **options)
    copy_image(data, tmp_path / "copy")
    for source in (data, Image.open(io.BytesIO(data)), read_image(data), tmp_path / "copy"):
        assert_decodes_to(source, RGB, 4)


def test_read_image_applies_icc_profile_before_compositing():
    profile = build_wide_gamut_profile()
    image = Image.new("RGBA", (2, 1), (150, 70, 40, 255))
    expected = read_image(encode_image(image.convert("RGB"), "PNG", icc_profile=profile))
    image.putpixel((1, 0), (150, 70, 40, 0))
    for stored in (image, image.quantize()):
        actual = read_image(encode_image(stored, "PNG", icc_profile=profile))
        assert np.asarray(actual).tolist() == [[list(expected.getpixel((0, 0))), [255] * 3]]


def test_read_image_ignores_srgb_and_invalid_profiles():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"not a profile", srgb[:200]):
        assert_decodes_to(encode_image(PHOTO, "PNG", icc_profile=profile), RGB)
    assert_decodes_to(encode_image(PHOTO.convert("L"), "PNG", icc_profile=srgb), GREY)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "invalid_value"),
    [
        (29_300, 30_800, np.uint16, 0),
        (7_000, 8_500, np.uint16, 0),
        (40_000, 41_000, np.uint16, 65_535),
        (20, 35, np.float32, np.nan),
        (-15, 10, np.float32, np.nan),
        (-1_000, 3_000, np.int32, -1_000),
    ],
)
def test_read_image_stretches_single_band_measurements(low, high, dtype, invalid_value):
    ramp = np.tile(np.linspace(0, 1, 200), (20, 1))
    values = (low + (high - low) * ramp).astype(dtype)
    values[3, 3] = invalid_value
    assert_decodes_to(encode_image(Image.fromarray(values), "TIFF"), ramp * 255, 0.7)


def test_read_image_preserves_low_contrast_that_fits_8_bits():
    gray = GREY // 8 + 100
    for source in (gray.astype(np.uint16) * 257, gray / np.float32(255)):
        assert_decodes_to(encode_image(Image.fromarray(source), "TIFF"), gray)


def test_read_image_distinguishes_fourth_band_from_alpha():
    def remove_extra_samples_tag(bands):
        data = encode_image(Image.fromarray(bands), "TIFF")
        return data.replace(struct.pack("<HHI", 338, 3, 1), struct.pack("<HHI", 65_000, 3, 1))

    assert_decodes_to(remove_extra_samples_tag(np.dstack([RGB, GREY])), RGB)
    mask = np.where(GREY > 128, 255, 0).astype(np.uint8)
    composited = np.where(mask[..., None], RGB, 255)
    assert_decodes_to(remove_extra_samples_tag(np.dstack([RGB, mask])), composited)
    declared_alpha = np.dstack([RGB, np.zeros_like(GREY)])
    assert_decodes_to(encode_image(Image.fromarray(declared_alpha), "TIFF"), 255)


def test_read_image_tolerates_corrupt_exif(tmp_path):
    exif = build_exif(6)
    exif.get_ifd(0x8825).update({0: b"2200", 6: 12.5})
    intact, generator = exif.tobytes(), np.random.default_rng(0)
    for index in range(150):
        corrupt = bytearray(intact)
        corrupt[generator.integers(6, len(intact))] = generator.integers(13)
        data = encode_image(PHOTO, ("JPEG", "PNG")[index % 2], exif=bytes(corrupt))
        with warnings.catch_warnings(action="ignore"):
            copy_image(data, tmp_path / str(index))
            with Image.open(tmp_path / str(index)) as copy:
                assert read_image(data).size == probe_image(data).size == copy.size


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}]
)
def test_jpeg_is_rejected_only_if_pixel_data_is_missing(options):
    data = encode_image(PHOTO, "JPEG", quality=90, **options)
    expected = np.asarray(read_image(data))
    for missing_byte_count in (1, 2):
        assert_decodes_to(data[:-missing_byte_count], expected)
    for length in range(len(data) - 4):
        with pytest.raises(ImageError):
            read_image(data[:length])


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_read_image_reads_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as file:
            file.write(encode_image(PHOTO, "PNG"))
        assert_decodes_to(f"/dev/fd/{reader}", RGB)


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_copy_image_stores_oriented_pixels(format, orientation, link, tmp_path):
    source, target = tmp_path / "source", tmp_path / "images" / "target"
    stored = PHOTO.transpose(STORED[orientation]) if orientation > 1 else PHOTO
    stored.save(source, format, exif=build_exif(orientation))
    assert copy_image(source, target, link) == (orientation != 1)
    assert target.is_symlink() == (link and orientation == 1)
    assert (target.read_bytes() == source.read_bytes()) == (orientation == 1)
    assert probe_image(target).orientation == 1
    with Image.open(target) as copy:
        assert copy.format == format
        assert format == "TIFF" or copy.getexif()[0x010F] == "Camera maker"
        assert_decodes_to(source, np.asarray(copy), 3)
    with pytest.raises(FileExistsError):
        copy_image(source, target, link)
