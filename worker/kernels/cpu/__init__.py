"""The `cpu` kernels, in numba. Each sums in one fixed order, so a row's result never depends on its batch.

- `backend.py` turns each operation into a kernel call. `recording.py` keeps the calls in a `Program` (`program.py`),
  which the threads of `team.py` run.
- `linear.py`, `integer.py`, `attention.py`, `kv_cache.py`, `recurrent.py`, `experts.py`, `rowwise.py` and
  `sampling.py` are the kernels. `matmul.py`, `tiles.py` and `maths.py` are their building blocks.
- For `integer.py`, `packing.py` and `twelve_bits.py` lay the weights out, and `rounding.py` the inputs.
- `llvm.py`, `vector.py`, `narrow.py`, `encodings.py`, `dots.py` and `constants.py` hold all the LLVM, and `compiler.py`
  compiles and caches.

This package may import the rest of `worker.kernels`, but not `cuda`, and `worker.weights`.
"""
