-- What each tenant has used, and whose turn it is.
--
-- With a --keys-file, a new sequence waits in its tenant's line, and enters the lane's stream only as it is claimed.
-- The turn goes to the tenant with the least service: the virtual token counter of Sheng et al., "Fairness in Serving
-- Large Language Models". All of a lane's waiting sequences are also in one stream, in the order of their arrival.

local PROMPT_TOKEN_COST = 1
local OUTPUT_TOKEN_COST = 2

-- Names a tenant's own list of something. `index_key` in keyspace.py does the same.
local function index_key(key, tenant)
  if not tenant or tenant == DEFAULT_TENANT then
    return key
  end
  return key .. ':' .. tenant
end

local function count_usage(tenant, model, counter, amount)
  if amount > 0 then
    local day = math.floor(NOW_S / 86400)
    model = model or redis.call('HGET', KEY.POOL, 'model_id') or '' -- a job of version 0.1 names none
    redis.call('HINCRBY', KEY.USAGE .. (tenant or DEFAULT_TENANT), day .. ' ' .. counter .. ' ' .. model, amount)
  end
end

local function count_sequences(lane, tenant, change)
  if redis.call('HINCRBY', KEY.TENANT_SEQUENCES .. lane, tenant, change) <= 0 then
    redis.call('HDEL', KEY.TENANT_SEQUENCES .. lane, tenant)
  end
end

local function add_service(lane, tenant, cost)
  local weight = redis.call('HGET', KEY.WEIGHTS, tenant) or 1
  local service = redis.call('ZINCRBY', KEY.SERVICE .. lane, cost / weight, tenant)
  redis.call('ZADD', KEY.TURNS .. lane, 'XX', service, tenant)
end

-- Returns the service below which no tenant may start to wait, so that none saves up turns by staying away.
local function least_service(lane)
  local next_in_turn = redis.call('ZRANGE', KEY.TURNS .. lane, 0, 0, 'WITHSCORES')[2]
  if next_in_turn then
    return next_in_turn - 1 -- just ahead, or a tie would be settled by name
  end
  -- Nobody waits, so what anyone has had so far was at no cost to the others.
  return tonumber(redis.call('ZRANGE', KEY.SERVICE .. lane, -1, -1, 'WITHSCORES')[2] or 0)
end

local function line_key(lane, tenant)
  return KEY.LINE .. lane .. ':' .. tenant
end

-- Puts a sequence at the end of its tenant's line, and returns its entry's id.
local function start_waiting(lane, tenant, job_id, index)
  local line = line_key(lane, tenant)
  if redis.call('EXISTS', line) == 0 then
    local service = math.max(least_service(lane), redis.call('ZSCORE', KEY.SERVICE .. lane, tenant) or -math.huge)
    redis.call('ZADD', KEY.SERVICE .. lane, service, tenant)
    redis.call('ZADD', KEY.TURNS .. lane, service, tenant)
  end
  local entry_id = redis.call('XADD', KEY.WAITING .. lane, '*', 'job', job_id, 'sequence', index, 'tenant', tenant)
  redis.call('XADD', line, entry_id, 'job', job_id, 'sequence', index)
  return entry_id
end

-- Takes a sequence out of its tenant's line, and says whether it was there.
local function stop_waiting(lane, tenant, entry_id)
  local line = line_key(lane, tenant)
  redis.call('XDEL', line, entry_id)
  if redis.call('XLEN', line) == 0 then
    redis.call('DEL', line)
    redis.call('ZREM', KEY.TURNS .. lane, tenant)
  end
  return redis.call('XDEL', KEY.WAITING .. lane, entry_id) == 1
end

-- Counts a lane's unfinished sequences.
local function lane_depth(lane)
  return redis.call('XLEN', KEY.QUEUE .. lane) + redis.call('XLEN', KEY.WAITING .. lane)
end
