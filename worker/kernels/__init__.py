"""The operations that the decoder is written against, and their implementations.

`interface.py` declares the operations, `operands.py` has what they take, and `batch.py` builds the input of a forward
pass. `reference/` (plain torch), `cpu/` (numba) and `cuda/` (Triton) implement them, and `choice.py` picks one.

This package may import `worker.weights` and `common`. It knows nothing of model families, scheduling or Redis.
"""
