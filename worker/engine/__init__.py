"""Continuous batching: the scheduler, the cache manager, the KV store, sampling, speculation and detokenizing.

`engine.py` runs the steps. The engine sees a model only through `worker.models.interface`, and knows nothing of Redis
or of settings.
"""
