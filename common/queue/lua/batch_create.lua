-- Arguments: id, the batch's spec, how long a batch that has ended is kept.

local id, spec, ttl = unpack(ARGV)
if redis.call('HSETNX', KEY.BATCH .. id, 'spec', spec) == 1 then
  redis.call('HSET', KEY.BATCH .. id, 'status', 'validating', 'ttl', ttl)
  redis.call('ZADD', KEY.BATCHES, NOW_MS, id)
  redis.call('SADD', KEY.OPEN_BATCHES, id)
end
