-- Adds a job and an entry for each of its sequences. Returns 0 if there is no room for it.
-- Arguments: id, lane, dialect, ttl, webhook, traceparent, the bytes to reserve (0 for a direct request), the limits on
-- sequences and on bytes, the number of sequences, then each one's prompt length, request and prefix hashes.

local id, lane, dialect = next_argument(), next_argument(), next_argument()
local ttl, webhook, traceparent = next_argument(), next_argument(), next_argument()
local reserved, max_sequences, max_bytes = tonumber(next_argument()), tonumber(next_argument()), tonumber(next_argument())
local job, queue, size = KEY.JOB .. id, KEY.QUEUE .. lane, tonumber(next_argument())
local OVERHEAD_BYTES = 1024 -- of a job's keys and fields
local NUM_RECENT = 12

-- A job is let into an empty lane whatever its size, or it could never run.
local function lane_is_full()
  local length = redis.call('XLEN', queue)
  local workers = lane == 'interactive' and math.max(1, #live_workers()) or 1
  return length > 0 and length + size > max_sequences * workers
end

local function store_is_full()
  forget_expired()
  local used = tonumber(redis.call('HGET', KEY.POOL, 'bytes') or 0)
  return used > 0 and used + reserved > max_bytes
end

-- A hint is used up by the one request that follows it, so a popular prefix does not crowd one worker.
local function hinted_worker(hashes)
  for _, hash in ipairs(hashes) do
    local worker = redis.call('GETDEL', KEY.HINT .. hash)
    if worker then
      return worker
    end
  end
end

if redis.call('EXISTS', job) == 1 then
  return 1 -- sent again
end
if lane_is_full() or (reserved > 0 and store_is_full()) then
  return 0
end

redis.call('HSET', job, 'status', 'queued', 'lane', lane, 'dialect', dialect, 'ttl', ttl, 'created', NOW_MS,
  'size', size, 'open', size, 'attempts', 0, 'traceparent', traceparent, 'bytes', OVERHEAD_BYTES + #dialect + #webhook)
if reserved > 0 then
  redis.call('ZREM', KEY.EXPIRIES, id) -- an idempotency key may bring back the id of a job that has expired
  charge(id, OVERHEAD_BYTES + reserved)
else
  redis.call('HSET', job, 'watched_until', NOW_MS + WATCH_MS)
end
if webhook ~= '' then
  redis.call('HSET', job, 'webhook', webhook)
end
for index = 0, size - 1 do
  local entry = redis.call('XADD', queue, '*', 'job', id, 'sequence', index)
  redis.call('HSET', job, 'entry:' .. index, entry, 'logged:' .. index, 0,
    'prompt_length:' .. index, next_argument(), 'request:' .. index, next_argument())
  local worker = hinted_worker(next_list())
  if worker then
    redis.call('HSET', job, 'prefers:' .. index, worker)
  end
end
redis.call('LPUSH', KEY.RECENT, id)
redis.call('LTRIM', KEY.RECENT, 0, NUM_RECENT - 1)
wake_workers()
return 1
