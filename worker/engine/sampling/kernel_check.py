"""Takes the fused sampling kernel into use, if it draws what the plain sampler draws."""

import logging
from importlib import import_module

import torch

from common.errors import first_line
from common.generation import SamplingParams
from worker.engine.sampling.logits_processors import SamplingRow
from worker.engine.sampling.sampler import SamplingKernel, sample
from worker.models.interface import Placement

SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=1.5, min_p=0.01, seed=1),
    SamplingParams(temperature=2.0, top_k=20, top_p=0.8, seed=2),
)
# Logits this far apart leave few likely tokens, so rounding is most unlikely to change a draw.
LOGIT_SPREAD = 5.0
LOGPROB_TOLERANCE = 1e-3

log = logging.getLogger(__name__)


def load_sampling_kernel(placement: Placement, vocab_size: int) -> SamplingKernel | None:
    """Return the kernel, compiled and checked, or None if the plain sampler is to be used."""
    if placement.kernels not in ("cpu", "cuda"):
        return None
    try:
        kernel: SamplingKernel = import_module(f"worker.kernels.{placement.kernels}.sampling").sample
        for dtype in {placement.dtype, torch.float32}:  # logits processors work in float32
            _check(kernel, placement.device, dtype, vocab_size)
    except Exception as error:  # compilers and launchers raise many kinds
        log.warning("The slower plain sampler is used, since the fused one failed its check: %s", first_line(error))
        return None
    return kernel


def _check(kernel: SamplingKernel, device: torch.device, dtype: torch.dtype, vocab_size: int) -> None:
    rows = [SamplingRow(sampling, history=[0]) for sampling in SAMPLINGS]
    noise = torch.randn(len(rows), vocab_size, generator=torch.Generator().manual_seed(0))
    logits = (noise * LOGIT_SPREAD).to(dtype)
    for fused, plain in zip(sample(logits.to(device), rows, kernel), sample(logits, rows), strict=True):
        assert plain
        agrees = fused and fused.id == plain.id and abs(fused.logprob - plain.logprob) < LOGPROB_TOLERANCE
        if not agrees:
            raise ValueError(f"it gave {fused} in place of {plain}")
