"""What the CPU benchmarks share."""

import os
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.peers import CAPTION

EXAMPLE = Path(__file__).parents[1] / "examples" / "coffee.jpg"
LABELS = [label.strip() for label in CAPTION.split(".")[:-1]]


def hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [cpu[1] if cpu else platform.machine(), f"{len(os.sched_getaffinity(0))} cores"]
    for name in ("torch", "transformers", "onnxruntime", "openvino"):
        try:
            parts.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    return ", ".join(parts)


def peak_gigabytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
