"""The processes of one run, as torchrun started them; or this process alone."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class DistributedContext:
    def __init__(self, device: torch.device) -> None:
        self.device, self.world_size, self.rank = device, 1, 0
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if device.type == "cuda":
                self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
                torch.cuda.set_device(self.device)
            if not dist.is_initialized():
                dist.init_process_group(dist.get_default_backend_for_device(device))
                atexit.register(
                    lambda: dist.destroy_process_group() if dist.is_initialized() else None
                )
            self.world_size, self.rank = dist.get_world_size(), dist.get_rank()
        self.is_main_process = self.rank == 0

    def wrap_module(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module) if self.world_size > 1 else module

    def reduce_sum(self, values: Tensor) -> Tensor:
        """In place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """Return the main process's `value`."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]
