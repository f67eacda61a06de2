-- Returns some fields of a job, and its log from an event on. Arguments: id, that event's offset, the fields.
-- Unlike a transaction, a script can run while Redis is out of memory.

local id, offset = next_argument(), next_argument()
return { redis.call('HMGET', KEY.JOB .. id, unpack(next_list())), redis.call('LRANGE', KEY.LOG .. id, offset, -1) }
