"""Single operations, on any set of kernels."""

import torch

from worker.kernels.batch import BatchBuffers
from worker.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)


def run(kernels, operation):
    kernels.run(lambda _: operation(), BatchBuffers(1, 1, 1, CPU).fill([]))


def apply_linear(kernels, layer, x, residual=None):
    prepared = kernels.prepare(layer)
    out = torch.empty(len(x), layer.weight.shape[0] // (1 + layer.gated)) if residual is None else residual.clone()
    run(kernels, lambda: kernels.linear(x, prepared, out, add=residual is not None))
    return out
