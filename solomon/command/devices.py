"""Where a run computes: which device, and among which other processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def choose_device(name: str) -> torch.device:
    """The device that `--device` names; for "auto", the best there is."""
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":  # processes that would have to share an accelerator use the CPU
        needed = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        name = next((kind for kind in counts if counts[kind] >= needed), "cpu")
    kind, _, index = name.partition(":")
    index = index or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else "0")
    if kind not in counts or not index.isdecimal():
        raise ValueError(f"--device must be cpu, cuda or mps, not {name!r}")
    if int(index) >= counts[kind]:
        raise ValueError(f"--device {name} is not available here; use --device cpu")
    return torch.device(kind, int(index)) if kind == "cuda" else torch.device(kind)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` started this one."""
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def from_first(value: Any) -> Any:
    """The first process's `value`, in every process."""
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]
