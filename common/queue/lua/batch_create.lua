-- Returns 0 if there is no room for a copy of the batch's lines.
-- Arguments: id, the batch's spec, how long it is kept once it has ended, its input's bytes, the limit on bytes.

local id, spec, ttl, size, limit = unpack(ARGV)
if redis.call('EXISTS', KEY.BATCH .. id) == 0 then
  forget_expired()
  if (redis.call('HGET', KEY.POOL, 'bytes') or 0) + size > tonumber(limit) then
    return 0
  end
  charge(id, tonumber(size))
  redis.call('HSET', KEY.BATCH .. id, 'spec', spec, 'status', 'validating', 'ttl', ttl, 'kept_at', clock[1])
  redis.call('ZADD', KEY.BATCHES, NOW_MS, id)
  redis.call('SADD', KEY.OPEN_BATCHES, id)
end
return 1
