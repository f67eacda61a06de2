"""The loop between the queue and the engine.

`loop.py` steps the engine on what `partitions.py` claims, `preprocessor.py` compiles grammars and encodes images,
`publisher.py` logs tokens, `pacing.py` sizes steps by time, and `heartbeat.py` renews leases.
No other package of the worker talks to Redis.
"""
