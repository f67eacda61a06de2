-- Takes a worker off the list. Argument: the worker.

redis.call('DEL', KEY.WORKER .. ARGV[1])
redis.call('ZREM', KEY.WORKERS, ARGV[1])
