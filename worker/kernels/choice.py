"""Picks the device and the kernels for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from common.errors import StartupError, first_line
from worker.kernels.interface import Kernels
from worker.kernels.reference import ReferenceKernels


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing backend
        raise StartupError(f"--device {name} is not usable ({first_line(error)}): try --device cpu") from error


def choose_kernels(name: str | None, device: torch.device, dtype: torch.dtype, num_threads: int) -> Kernels:
    """`dtype` is that of the weights."""
    on_cpu = device.type == "cpu"
    if name == "reference" or (name is None and not on_cpu):
        torch.set_num_threads(num_threads)
        return ReferenceKernels(device, torch.float32 if on_cpu else dtype)
    if not on_cpu:
        raise StartupError(f"the cpu kernels do not run on {device}: leave out --kernels, or add --device cpu")

    from worker.kernels.cpu.backend import CpuKernels  # numba is slow to import

    torch.set_num_threads(1)  # torch's idle threads would spin on the cores that ours work on
    return CpuKernels(num_threads)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
