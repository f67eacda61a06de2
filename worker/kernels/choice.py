"""Picks the device and the kernels for it."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from common.errors import StartupError, first_line
from worker.kernels.interface import Kernels
from worker.kernels.reference.backend import ReferenceKernels
from worker.kernels.shard import Shard
from worker.kernels.workload import Workload

MIN_DRIVERS = {"12": 525, "13": 580}  # by the major version of CUDA
CACHE_DTYPES = {  # the values of --kv-cache-dtype that each set of kernels takes
    "cpu": {"float32": torch.float32, "int16": torch.int16, "int8": torch.int8},
    "cuda": {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2},
}

log = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """Return the device of this name, or the default one, after checking that torch can use it."""
    name = name or _default_device()
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing backend
        advice = _driver_advice(error) or "try --device cpu"
        raise StartupError(f"--device {name} is not usable ({first_line(error)}): {advice}") from error


def _default_device() -> str:
    """Pick the accelerator, if there is one. A Mac's is passed over, since it has only the reference kernels."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        _warn_of_an_unusable_gpu()
    if accelerator is None or accelerator.type == "mps":
        return "cpu"
    return str(accelerator)


def _warn_of_an_unusable_gpu() -> None:
    """Say why a torch that has CUDA finds no GPU, unless the machine simply has none."""
    if not torch.version.cuda:
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "no NVIDIA driver" in str(error) or "No CUDA GPUs" in str(error):
            return
        advice = _driver_advice(error) or "check the driver with nvidia-smi"
        log.warning("THE GPU IS NOT USED, and the model runs on the CPU (%s): %s", first_line(error), advice)


def _driver_advice(error: Exception) -> str | None:
    if not torch.version.cuda or "too old" not in str(error):
        return None
    version = MIN_DRIVERS.get(torch.version.cuda.partition(".")[0])
    driver = f"NVIDIA's driver {version} or later" if version else "a newer driver"
    return f"this torch is for CUDA {torch.version.cuda}, so install {driver}, or a torch for an older CUDA"


def is_before_ampere(device: torch.device) -> bool:
    """Tell whether this is an NVIDIA GPU that lacks bfloat16, as a T4 does."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


def choose_kernels(
    name: str | None,
    device: torch.device,
    dtype: torch.dtype,
    workload: Workload,
    num_threads: int,
    graph_sizes: Sequence[int],
    shard: Shard,
    cache_dtype: torch.dtype | None = None,
    rounds: bool = False,
) -> Kernels:
    """Build the kernels that `name` asks for, or else the fastest for the device. `dtype` is that of the weights.

    With `rounds`, the `cpu` kernels give up some precision for speed.
    """
    torch.set_num_threads(num_threads)
    wanted = name or device.type
    if cache_dtype and cache_dtype not in CACHE_DTYPES.get(wanted, {}).values():
        offered = " or ".join(CACHE_DTYPES.get(wanted, {}))
        advice = f"use {offered}, or leave it out" if offered else "leave it out"
        raise StartupError(f"the {wanted} kernels do not have this --kv-cache-dtype: {advice}")
    if wanted == "cpu":
        default_cache_dtype = torch.int16 if rounds and dtype != torch.float32 else torch.float32
        return _cpu_kernels(device, num_threads, shard, cache_dtype or default_cache_dtype, rounds)

    if wanted == "cuda":
        obstacle = _obstacle_to_cuda(device, dtype, workload, shard, cache_dtype)
        if shard.all_reduce_min(not obstacle):  # shards must agree, or their pages and sums would differ
            from worker.kernels.cuda.selection import Selection

            return Selection(workload, device, dtype, cache_dtype, shard).build(graph_sizes)
        reason = obstacle or "they cannot on another shard"
        problem = f"the cuda kernels cannot run on {device}, since {reason}"
        is_required = name or cache_dtype
        if is_required:
            raise StartupError(problem)
        log.warning("The slower reference kernels are used: %s", problem)
    return ReferenceKernels(device, torch.float32 if device.type == "cpu" else dtype, shard)


def _cpu_kernels(
    device: torch.device, num_threads: int, shard: Shard, cache_dtype: torch.dtype, rounds: bool
) -> Kernels:
    if device.type != "cpu":
        raise StartupError(f"the cpu kernels do not run on {device}: leave out --kernels, or add --device cpu")
    from worker.kernels.cpu.backend import CpuKernels  # numba is slow to import

    torch.set_num_threads(1)  # torch's idle threads would spin on the cores that ours work on
    return CpuKernels(num_threads, shard, cache_dtype, rounds)


def _obstacle_to_cuda(
    device: torch.device, dtype: torch.dtype, workload: Workload, shard: Shard, cache_dtype: torch.dtype | None
) -> str | None:
    """Say why the `cuda` kernels cannot run here, or return None if they can."""
    if is_before_ampere(device):
        return "it is older than Ampere"
    if device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            return "it is not a GPU: leave out --kernels"
        if dtype == torch.bfloat16:
            return "Triton's interpreter gets bfloat16 wrong: add --dtype float32"
        return None
    try:
        from worker.kernels.cuda.selection import Selection
    except ImportError as error:
        fault: str | None = first_line(error)
    else:
        fault = Selection(workload, device, dtype, cache_dtype, shard).fault_in_triton()
    return fault and f"Triton fails ({fault}): install the triton that torch asks for, and a C compiler"


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch this many threads for the length of the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
