-- Counts the bytes that jobs, files and batch jobs take in Redis.

-- An account has a total (a field of the pool's hash), a charge for each id, and the times at which those expire.
local STORED = { total = 'bytes', charges = KEY.CHARGES, expiries = KEY.EXPIRIES } -- all but direct requests
local DIRECT = { total = 'direct_bytes', charges = KEY.DIRECT_CHARGES, expiries = KEY.DIRECT_EXPIRIES }
local MAX_FORGOTTEN = 100 -- in one call, which blocks Redis

local function used_bytes(account)
  return tonumber(redis.call('HGET', KEY.POOL, (account or STORED).total) or 0)
end

local function charged_bytes(id, account)
  return tonumber(redis.call('HGET', (account or STORED).charges, id) or 0)
end

local function tenant_bytes(tenant)
  return tonumber(redis.call('HGET', KEY.TENANT_BYTES, tenant) or 0)
end

-- Has what is about to be charged to STORED count for a tenant too.
local function set_owner(id, tenant)
  if tenant ~= DEFAULT_TENANT then
    redis.call('HSET', KEY.OWNERS, id, tenant)
  end
end

-- Counts a change of bytes for their owner. What no longer takes any leaves the owner's lists.
local function charge_owner(id, bytes, growth)
  local owner = redis.call('HGET', KEY.OWNERS, id)
  if owner then
    redis.call('HINCRBY', KEY.TENANT_BYTES, owner, growth)
  end
  if bytes == 0 then
    redis.call('HDEL', KEY.OWNERS, id)
    redis.call('ZREM', index_key(KEY.JOBS, owner), id)
    redis.call('ZREM', index_key(KEY.FILES, owner), id)
  end
end

-- Sets the bytes that a job, a file or a batch job counts for, until it expires or is erased.
local function charge(id, bytes, account)
  account = account or STORED
  local growth = bytes - charged_bytes(id, account)
  redis.call('HINCRBY', KEY.POOL, account.total, growth)
  if account == STORED then
    charge_owner(id, bytes, growth)
  end
  if bytes > 0 then
    redis.call('HSET', account.charges, id, bytes)
  else
    redis.call('HDEL', account.charges, id)
    redis.call('ZREM', account.expiries, id)
  end
end

local function expired_ids(account)
  return redis.call('ZRANGE', account.expiries, '-inf', NOW_MS, 'BYSCORE', 'LIMIT', 0, MAX_FORGOTTEN)
end

-- Stops counting the bytes of what has expired, a limited number at a time. Returns how many.
local function forget_expired()
  local num_forgotten = 0
  for _, id in ipairs(expired_ids(STORED)) do
    charge(id, 0)
    num_forgotten = num_forgotten + 1
  end
  for _, job_id in ipairs(expired_ids(DIRECT)) do
    local ttl_s = redis.call('HGET', KEY.JOB .. job_id, 'ttl')
    if ttl_s then -- it is still running
      redis.call('ZADD', DIRECT.expiries, NOW_MS + 1000 * ttl_s, job_id)
    else
      charge(job_id, 0, DIRECT)
      num_forgotten = num_forgotten + 1
    end
  end
  return num_forgotten
end
