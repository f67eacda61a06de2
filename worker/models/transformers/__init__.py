"""The transformers back end: vision towers, and the models that do not fit the decoder, on transformers' own modules.

`modules.py` loads a module, and `probes.py` finds out at startup what it can do. `tower.py` encodes images, for the
decoder too. There are two runners:

- `paged.py` runs a plain attention model on our paged KV cache. `tracing.py` describes its attention layers, and
  `linears.py` moves its weights to our kernels.
- `runner.py` runs any other model on transformers' caches. `calls.py` builds each forward pass's arguments, and
  `cache.py` regroups the caches between passes.

Of the rest of `worker.models`, this package may import only `interface.py`, `cache.py` and `context.py`.
"""
