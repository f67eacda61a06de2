"""Compares the `cuda` kernels with `reference` at start-up, so that a faulty one costs speed and not correctness."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from common.errors import first_line
from worker.kernels.cuda.trials import Trial
from worker.kernels.interface import Kernels
from worker.kernels.reference.backend import ReferenceKernels

TOLERANCE = 0.03  # of a row's norm. One rounding to bfloat16 is up to 0.004


def find_fault(trials: Sequence[Trial], kernels: Kernels) -> str | None:
    """Run the trials, and say how the kernels fail them. Return None if they match `reference` on the CPU."""
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    for trial in trials:
        expected = _run(trial, reference)
        try:
            actual = _run(trial, kernels)
        except Exception as error:  # compilers and libraries raise anything
            return first_line(error)
        errors = (actual - expected).norm(dim=1)
        if not (errors <= TOLERANCE * expected.norm(dim=1)).all():  # NaN fails too
            return "its results differ from those of the reference kernels"
    return None


def _run(trial: Trial, kernels: Kernels) -> Tensor:
    results = []
    for forward, batch, out in trial(kernels):
        # A wait would spoil a capture, which torch does not recover from. So the eager run has to find it.
        with _waits_forbidden(kernels.device.type == "cuda" and not kernels.graph_sizes):
            kernels.run(forward, batch)
        results.append(out.to("cpu", torch.float32, copy=True))
    return torch.cat(results)


@contextmanager
def _waits_forbidden(are_forbidden: bool) -> Iterator[None]:
    """Make torch raise an error at anything that waits for the device, such as `.item()`."""
    if not are_forbidden:
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
