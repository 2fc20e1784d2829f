"""Places new tensors beside an inaccessible page, so that an out-of-bounds access crashes."""

import ctypes
import mmap

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PROT_NONE = 0


class GuardPages(TorchDispatchMode):
    """Alternates between a guard page right after a tensor and one right before it."""

    def __init__(self):
        super().__init__()
        self.allocation_count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if type(result) is not torch.Tensor or not result.is_cpu or result.is_mkldnn:
            return result
        address = result.untyped_storage().data_ptr()
        inputs = [x for x in (*arguments, *(options or {}).values()) if isinstance(x, torch.Tensor)]
        is_view = any(not x.is_mkldnn and x.untyped_storage().data_ptr() == address for x in inputs)
        return result if is_view or not result.numel() else self._copy_to_guarded_memory(result)

    def _copy_to_guarded_memory(self, tensor):
        size, page = tensor.untyped_storage().nbytes(), mmap.PAGESIZE
        end = page + size + -size % page
        memory = mmap.mmap(-1, end + page, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for offset in (0, end):
            assert not ctypes.CDLL(None).mprotect(
                ctypes.c_void_p(address + offset), page, _PROT_NONE
            )
        self.allocation_count += 1
        start = end - size if self.allocation_count % 2 else page
        ctypes.memmove(address + start, tensor.untyped_storage().data_ptr(), size)
        count = size // tensor.itemsize
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=start)
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype).set_(flat.untyped_storage(), *layout)
