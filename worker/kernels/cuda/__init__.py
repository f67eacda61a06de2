"""The `cuda` kernels: cuBLAS, Triton and flash-attn, replayed as CUDA graphs.

`backend.py` implements the interface. `attention.py`, `recurrent.py`, `fused.py`, `matmul.py` and `fp8.py` are Triton,
`flash.py` calls flash-attn, and `graphs.py` captures decode steps.
`sampling.py` is the fused sampler, also in Triton, which the engine calls after the forward pass.

This package may import the rest of `worker.kernels`, but not `cpu`, and `worker.weights` and `common`.
"""
