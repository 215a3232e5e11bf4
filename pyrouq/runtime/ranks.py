"""The processes of one ``torchrun``, which each hold a shard of the rows."""

import atexit
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from pyrouq.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """This process's number, and how many there are. By default it is alone."""

    own: int = 0
    count: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        """Torch's default process group, which is started on gloo if there is none."""
        if not distributed.is_initialized():
            if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
                raise InputError(
                    "distributed=True needs several processes: start the script with "
                    "`torchrun --standalone --nproc-per-node 2 script.py`."
                )
            distributed.init_process_group("gloo")
            atexit.register(_leave)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order. All must call it."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def average(self, *tensors: Tensor) -> None:
        """Replace each tensor with its mean over the ranks, in one exchange. All must call it."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten().double() for tensor in tensors]) / self.count
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
