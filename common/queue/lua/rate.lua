-- Takes from a tenant's token buckets: from all of them, or from none. Each fills up in a minute.
-- Arguments: tenant, buckets (by name: limit, cost and any level that is needed),
--   outputs (by partition: all the tokens that the tenant has had generated there).
-- Returns: is_taken, levels (by name, as text, since Redis would round a number).

local MINUTE_MS = 60000
local KEPT_S = 3600 -- after any debt is paid
local MAX_DEBT_S = 366 * 86400

local rates = KEY.RATES .. args.tenant
local elapsed_ms = math.max(0, NOW_MS - (redis.call('HGET', rates, 'at') or NOW_MS))

-- Output is paid for after it has been made. This returns what has been made since the last call.
local function take_new_output()
  local num_tokens = 0
  for partition, total in pairs(args.outputs) do
    local field = 'output:' .. partition
    local paid = tonumber(redis.call('HGET', rates, field) or total)
    num_tokens = num_tokens + math.max(0, total - paid)
    redis.call('HSET', rates, field, math.max(total, paid))
  end
  return num_tokens
end

-- Nothing is owed for a time without a limit.
local had_token_limit = redis.call('HEXISTS', rates, 'tokens') == 1
local new_output = take_new_output()
local owed = { requests = 0, tokens = had_token_limit and new_output or 0 }

local levels = {}
local is_taken = true
for name, bucket in pairs(args.buckets) do
  local level = (redis.call('HGET', rates, name) or bucket.limit) - owed[name] + bucket.limit * elapsed_ms / MINUTE_MS
  levels[name] = math.min(level, bucket.limit)
  if bucket.needed and levels[name] < bucket.needed then
    is_taken = false
  end
end

local debt_s = 0
for name, bucket in pairs(args.buckets) do
  if is_taken then
    levels[name] = levels[name] - bucket.cost
  end
  debt_s = math.max(debt_s, math.ceil(-60 * levels[name] / bucket.limit))
  levels[name] = tostring(levels[name])
  redis.call('HSET', rates, name, levels[name])
end
redis.call('HSET', rates, 'at', NOW_MS)
redis.call('EXPIRE', rates, math.min(debt_s, MAX_DEBT_S) + KEPT_S)
return named({ is_taken = is_taken, levels = named(levels) })
