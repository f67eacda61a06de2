"""Picks the device and the kernels for it."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from common.errors import StartupError, first_line
from worker.kernels.interface import Kernels
from worker.kernels.operands import AttentionConfig, Norm
from worker.kernels.reference.backend import ReferenceKernels
from worker.kernels.shard import Shard

log = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """Return the device of this name, or the default one, after checking that torch can use it."""
    name = name or _default_device()
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing backend
        raise StartupError(f"--device {name} is not usable ({first_line(error)}): try --device cpu") from error


def _default_device() -> str:
    """Pick the accelerator, if there is one. A Mac's is passed over, since it has only the reference kernels."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return "cpu"
    return str(accelerator)


def choose_kernels(
    name: str | None,
    device: torch.device,
    dtype: torch.dtype,
    heads: Sequence[AttentionConfig],
    num_threads: int,
    graph_sizes: Sequence[int],
    shard: Shard,
    cache_dtype: torch.dtype | None = None,
) -> Kernels:
    """Build the kernels that `name` asks for, or else the fastest for the device.

    `dtype` is that of the weights, and `heads` are those of each layer that has attention.
    """
    torch.set_num_threads(num_threads)
    wanted = name or device.type
    if cache_dtype and wanted != "cuda":
        raise StartupError("--kv-cache-dtype needs the cuda kernels: leave it out")
    if wanted == "cpu":
        return _cpu_kernels(device, num_threads, shard)

    if wanted == "cuda":
        obstacle = _obstacle_to_cuda(device, dtype)
        runs_on_every_shard = shard.all_reduce_min(
            not obstacle
        )  # shards must agree, or their pages and sums would differ
        if runs_on_every_shard:
            return _cuda_kernels(device, dtype, heads, graph_sizes, shard, cache_dtype)
        reason = obstacle or "they cannot on another shard"
        problem = f"the cuda kernels cannot run on {device}, since {reason}"
        is_required = name or cache_dtype
        if is_required:
            raise StartupError(problem)
        log.warning("The slower reference kernels are used: %s", problem)
    return ReferenceKernels(device, torch.float32 if device.type == "cpu" else dtype, shard)


def _cpu_kernels(device: torch.device, num_threads: int, shard: Shard) -> Kernels:
    if device.type != "cpu":
        raise StartupError(f"the cpu kernels do not run on {device}: leave out --kernels, or add --device cpu")
    from worker.kernels.cpu.backend import CpuKernels  # numba is slow to import

    torch.set_num_threads(1)  # torch's idle threads would spin on the cores that ours work on
    return CpuKernels(num_threads, shard)


def _cuda_kernels(
    device: torch.device,
    dtype: torch.dtype,
    heads: Sequence[AttentionConfig],
    graph_sizes: Sequence[int],
    shard: Shard,
    cache_dtype: torch.dtype | None,
) -> Kernels:
    from worker.kernels.cuda import flash
    from worker.kernels.cuda.backend import CudaKernels

    use_flash = False
    if heads and not cache_dtype:  # flash-attn cannot read an FP8 cache
        use_flash = bool(shard.all_reduce_min(flash.is_usable(heads[0], device, dtype)))
    return CudaKernels(device, dtype, shard, graph_sizes, use_flash, cache_dtype)


def _obstacle_to_cuda(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why the `cuda` kernels cannot run here, or return None if they can."""
    if device.type == "cuda":
        if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
            return "it is older than Ampere"
    elif os.environ.get("TRITON_INTERPRET") != "1":
        return "it is not a GPU: leave out --kernels"
    elif dtype == torch.bfloat16:
        return "Triton's interpreter gets bfloat16 wrong: add --dtype float32"
    try:
        _launch_a_triton_kernel(device)
    except Exception as error:
        return f"Triton fails ({first_line(error)}): install the triton that torch asks for, and a C compiler"
    return None


def _launch_a_triton_kernel(device: torch.device) -> None:
    from worker.kernels.cuda.fused import add_and_norm

    x = torch.ones(1, 16, device=device)
    add_and_norm(x, None, Norm(x[0], None, eps=1e-5, centered=False), torch.empty_like(x))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch this many threads for the length of the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
