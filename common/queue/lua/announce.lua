-- Lists a worker for the length of a lease, and forgets those that are gone.
-- Arguments: worker, its status, the pool's record.

local worker, status, record = unpack(ARGV)

redis.call('ZREMRANGEBYSCORE', KEY.WORKERS, '-inf', NOW_MS)
redis.call('SET', KEY.WORKER .. worker, status, 'PX', LEASE_MS)
redis.call('ZADD', KEY.WORKERS, NOW_MS + LEASE_MS, worker)
redis.call('SET', KEY.POOL, record)

for _, lane in ipairs(LANES) do
  local consumers = redis.pcall('XINFO', 'CONSUMERS', KEY.QUEUE .. lane, GROUP)
  for _, consumer in ipairs(consumers) do
    local name, pending = consumer[2], consumer[4]
    -- Deleting a consumer would discard its pending entries.
    if pending == 0 and redis.call('EXISTS', KEY.WORKER .. name) == 0 then
      redis.call('XGROUP', 'DELCONSUMER', KEY.QUEUE .. lane, GROUP, name)
    end
  end
end
