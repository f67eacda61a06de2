-- Lists a worker for the length of a lease, and forgets those that are gone.
-- Arguments: worker_id, status, max_total_tokens,
--   settings: identity, dtype, adapters (JSON) and flags (JSON), which all of a pool's workers must share,
--   adapter_digests and adapter_files: in step with each other, and empty unless the last call asked for them.
-- Returns the pool's settings. If they are not the worker's, it is not listed.
-- Returns nil if the worker must call again with its adapters' files.

local TIDY_INTERVAL_MS = 1000

local settings = args.settings

local function read_pool()
  local identity, dtype, adapters, flags, max_total_tokens, limiter =
    unpack(redis.call('HMGET', KEY.POOL, 'identity', 'dtype', 'adapters', 'flags', 'max_total_tokens', 'limiter'))
  return {
    identity = identity,
    dtype = dtype,
    adapters = adapters,
    flags = flags,
    max_total_tokens = max_total_tokens,
    limiter = limiter, -- the worker whose limit that is
  }
end

-- Replaces the stored files with any that were sent, and says whether every adapter now has its files.
local function store_adapter_files()
  if #args.adapter_files > 0 or settings.adapters == '{}' then
    redis.call('DEL', KEY.ADAPTER_FILES)
  end
  for number, digest in ipairs(args.adapter_digests) do
    redis.call('HSET', KEY.ADAPTER_FILES, digest, args.adapter_files[number])
  end
  for _, digest in pairs(cjson.decode(settings.adapters)) do
    if redis.call('HEXISTS', KEY.ADAPTER_FILES, digest) == 0 then
      return false
    end
  end
  return true
end

-- Any worker may get any sequence, so the pool's limit is that of its smallest live worker.
local function should_set_limit(pool)
  if tonumber(args.max_total_tokens) < tonumber(pool.max_total_tokens) then
    return true
  end
  return not redis.call('ZSCORE', KEY.WORKERS, pool.limiter)
end

local function delete_unused_consumers(queue)
  for _, consumer in ipairs(redis.pcall('XINFO', 'CONSUMERS', queue, GROUP)) do
    local name = consumer[2]
    local num_pending = consumer[4]
    -- Deleting a consumer would discard its pending entries.
    if num_pending == 0 and not redis.call('ZSCORE', KEY.WORKERS, name) then
      redis.call('XGROUP', 'DELCONSUMER', queue, GROUP, name)
    end
  end
end

redis.call('HSETNX', KEY.POOL, 'identity', settings.identity) -- Redis may have been emptied
local pool = read_pool()
if pool.identity ~= settings.identity then
  return named({ identity = pool.identity, dtype = settings.dtype, adapters = settings.adapters, flags = settings.flags })
end

redis.call('ZREMRANGEBYSCORE', KEY.WORKERS, '-inf', NOW_MS)
local pool_flags = pool.flags or settings.flags -- workers of version 0.1 recorded none
local differs = pool.dtype ~= settings.dtype or pool.adapters ~= settings.adapters or pool_flags ~= settings.flags
if pool.dtype and differs and redis.call('ZCARD', KEY.WORKERS) > 0 then
  return named({ identity = pool.identity, dtype = pool.dtype, adapters = pool.adapters, flags = pool_flags })
end

-- An adapter is never listed without its files, or an API would prompt it as its base.
if not store_adapter_files() then
  return nil
end

redis.call('SET', KEY.WORKER .. args.worker_id, args.status, 'PX', LEASE_MS)
redis.call('ZADD', KEY.WORKERS, NOW_MS + LEASE_MS, args.worker_id)
if differs or not pool.flags then
  redis.call('HSET', KEY.POOL, 'dtype', settings.dtype, 'adapters', settings.adapters, 'flags', settings.flags)
end
if differs or should_set_limit(pool) then
  redis.call('HSET', KEY.POOL, 'max_total_tokens', args.max_total_tokens, 'limiter', args.worker_id)
end
record_heartbeat()
redis.call('HDEL', KEY.POOL, 'unserved_since')

-- This costs as much as there are workers, so not each of them does it.
if NOW_MS - (redis.call('HGET', KEY.POOL, 'tidied_at') or 0) > TIDY_INTERVAL_MS then
  redis.call('HSET', KEY.POOL, 'tidied_at', NOW_MS)
  for _, lane in ipairs(LANES) do
    delete_unused_consumers(KEY.QUEUE .. lane)
  end
end
return named(settings)
