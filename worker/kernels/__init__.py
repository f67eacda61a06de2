"""The operations that the decoder is written against, and their implementations.

`interface.py` declares the operations, `operands.py` has what they take, and `batch.py` the input of a forward pass,
which `batch_buffers.py` builds. `reference/` (plain torch), `cpu/` (numba) and `cuda/` (Triton) implement the
operations, and `choice.py` picks one of the three.

This package may import `worker.weights` and `common`. It knows nothing of model families, scheduling or Redis.
"""
