"""A model's independence of forks, compiler caches, image shapes and unsupported GPUs."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import deixis
from deixis.backends.arena import allocate
from deixis.backends.devices import choose_device
from deixis.backends.numba.cache import compile_cached
from deixis.backends.x86 import jit
from tests import tiny

FORK_SCRIPT = """
import os, signal, torch
from tests import tiny

torch.set_num_threads(2)
model = tiny.model("dino")
expected = model.detect(tiny.photo(), None, 0)
if (pid := os.fork()) == 0:
    signal.alarm(120)
    tiny.assert_same(model.detect(tiny.photo(), None, 0), expected)
    os._exit(0 if torch.get_num_threads() == 2 else 1)
assert os.waitpid(pid, 0)[1] == 0
tiny.assert_same(model.detect(tiny.photo(), None, 0), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")
def test_model_runs_in_parent_and_child_after_fork():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True, cwd=tiny.PHOTO.parents[1])


MEMORY_SCRIPT = """
import psutil, torch
from tests import tiny

model = tiny.model("dino")
assert model.backend == "torch"

def measure_after_new_shapes(sizes):
    for size in sizes:
        model.detect(tiny.photo(150 + size, 100), None, 0.9, size)
    return psutil.Process().memory_info().rss >> 20

before = measure_after_new_shapes(range(40, 64))
after = measure_after_new_shapes(range(64, 112))
assert after - before < 50, (before, after)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="measures glibc's heap")
def test_onednn_memory_is_bounded_over_image_shapes():
    environment = {k: x for k, x in os.environ.items() if not k.endswith("CACHE_CAPACITY")}
    command, environment = (
        [sys.executable, "-c", MEMORY_SCRIPT],
        environment | {"DEIXIS_AVX512": "0"},
    )
    subprocess.run(command, check=True, env=environment, cwd=tiny.PHOTO.parents[1])


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def zero_file_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 40] = bytes(40)
    path.write_bytes(data)


def replace_with_directory(path):
    path.unlink()
    path.mkdir()


def add_one(x):
    return x + 1


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
@pytest.mark.parametrize("damage", [truncate_file, zero_file_middle, replace_with_directory])
def test_damaged_numba_cache_is_recompiled(damage, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def count_cache_hits():
        kernel = compile_cached(add_one)
        assert kernel(1) == 2
        return kernel.stats.cache_hits.total()

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    damage(path)
    assert [count_cache_hits(), count_cache_hits()] == [0, damage is not replace_with_directory]


@pytest.mark.parametrize("damage", [truncate_file, zero_file_middle, replace_with_directory])
def test_damaged_x86_cache_entry_is_a_miss(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path))
    code = b"code" * 100
    jit._write_cache("kernel", code)
    assert jit._read_cache("kernel") == code
    damage(tmp_path / "kernels" / "kernel")
    assert jit._read_cache("kernel") is None
    assert jit._write_cache("kernel", code) == code


def test_x86_cache_ignores_renamed_entry_and_unwritable_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path))
    jit._write_cache("first", b"code")
    path = (tmp_path / "kernels" / "first").rename(tmp_path / "kernels" / "second")
    assert jit._read_cache("second") is None
    monkeypatch.setenv("DEIXIS_CACHE", str(path))
    assert jit._write_cache("first", b"code") == b"code"


def test_x86_source_hash_covers_subpackages(tmp_path):
    (tmp_path / "subpackage").mkdir()
    hashes = set()
    for source in ("a = 1", "a = 2"):
        (tmp_path / "subpackage" / "kernel.py").write_text(source)
        hashes.add(jit._hash_sources.__wrapped__(tmp_path))
    assert len(hashes) == 2


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_x86_backend_creates_no_onednn_kernel_per_image_shape(name):
    """oneDNN caches 1,024 kernels of about 0.5 MB each."""
    model, namespaces = tiny.model(name), set()
    if model._engine.backend != "x86":
        pytest.skip("the x86 kernels are not available")

    class RecordNamespaces(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            namespaces.add(function.namespace)
            return function(*arguments, **options or {})

    model.detect(tiny.photo(), tiny.labels_for(model), 0.9)  # caches the prompt
    with RecordNamespaces():
        model.detect(tiny.photo(111, 97), tiny.labels_for(model), 0.9)
    assert namespaces == {"aten"}


@pytest.mark.parametrize(
    ("capabilities", "architectures", "expected"),
    [
        ([(7, 0)], "sm_75 sm_80 sm_120 compute_120", "cpu"),
        ([(6, 1), (8, 9)], "sm_75 sm_86", "cuda:1"),
        ([(8, 9)], "sm_86", "cuda"),
        ([(8, 0)], "sm_86", "cpu"),
        ([(12, 0)], "sm_80 sm_90", "cpu"),
        ([(12, 0)], "sm_90 compute_90", "cuda"),
        ([(10, 3)], "sm_100a", "cpu"),
        ([(9, 0)], "sm_90a", "cuda"),
        ([(9, 4)], "gfx942", "cuda"),
    ],
)
def test_auto_device_skips_gpus_without_kernels(capabilities, architectures, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: capabilities[i or 0])
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    assert str(choose_device("auto")) == expected
    if expected != "cuda":
        with pytest.raises(deixis.DeixisError, match="no kernels for Test GPU"):
            choose_device("cuda:0")


@given(st.lists(st.tuples(st.integers(2**15, 2**19), st.booleans()), max_size=20))
def test_arena_allocations_never_overlap(requests):
    views = []
    for index, (size, keep) in enumerate(requests):
        tensor = allocate((size,), torch.float32).fill_(index)
        if keep:
            views.append((index, tensor[1:].numpy()))  # the only remaining reference
    assert all((view == index).all() for index, view in views)


def test_arena_reuses_memory_and_serves_oversized_requests():
    gc.collect()
    assert len({allocate((2**20,), torch.uint8).data_ptr() for _ in range(3)}) == 1
    assert allocate((2**29,), torch.uint8).numel() == 2**29
