"""Process-wide settings. Only the commands apply them; a library call never does."""

import atexit
import ctypes
import gc
import os
import platform
import sys

MAX_PIXELS = 500_000_000
_OBJECTS_PER_COLLECTION = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_process() -> None:
    from PIL import Image

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # we report a failed download, once
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice this
    # Importing torch makes many lasting objects, which are not worth searching for cycles.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(_skip_final_gc)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations for the next layer: fresh pages from the kernel are slow.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _skip_final_gc() -> None:
    if "triton" not in sys.modules:  # it would print every object of its own as a leak
        gc.freeze()
