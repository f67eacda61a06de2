"""Copies between the host and a device that do not wait for the work that is queued there."""

from typing import Any

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. torch keeps the pinned memory from other uses until the copy is done."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Fence:
    """A point in a device's queue. Only CUDA has these here: other devices' copies wait by themselves."""

    def __init__(self, device: torch.device) -> None:
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """Wait for the work that was queued before the fence, and for none that came after."""
        if self._event:
            self._event.synchronize()


class HostCopy:
    """A device's tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        if tensor.is_cuda:
            self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._tensor.copy_(tensor, non_blocking=True)
        self._fence = Fence(tensor.device)

    def tolist(self) -> list[Any]:
        self._fence.wait()
        return self._tensor.tolist()
