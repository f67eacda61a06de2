"""The `cuda` kernels: cuBLAS, Triton and flash-attn, replayed as CUDA graphs.

`backend.py` implements the interface, and `graphs.py` captures steps. `attention.py`, `recurrent.py`, `experts.py`,
`fused.py`, `matmul.py` and `fp8.py` are Triton. `flash.py`, `flash3.py`, `int4.py`, `scaled_mm.py` and `grouped_mm.py`
call libraries. At start-up, `selection.py` keeps those that `checks.py` finds to match `reference` on `trials.py`.
`sampling.py` is the fused sampler, also in Triton, which the engine calls after the forward pass.

This package may import the rest of `worker.kernels`, but not `cpu`, and `worker.weights` and `common`.
"""
