"""The loop between the queue and the engine.

`loop.py` claims sequences and steps the engine, `preprocessor.py` compiles their grammars and encodes their images,
`publisher.py` logs their tokens, `pacing.py` sizes steps by time, and `heartbeat.py` renews leases.
No other package of the worker talks to Redis.
"""
