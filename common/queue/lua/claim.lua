-- Gives a worker as many sequences as it has room for. Returns them, and whether more may be waiting.
-- Arguments: worker, fence, then for each lane the room in sequences, prompt tokens and cache tokens.

local MAX_STRIKES = 3
local OFFER_MS = 750 -- how long a worker has first call on a sequence whose prefix it holds
local MAX_ENTRIES = 1000 -- looked at in one call, which blocks Redis

local worker, fence, settled = next_argument(), next_argument(), is_settled()
local claimed, has_log, used, on_trial = {}, {}, { sequences = 0, tokens = 0, entries = 0 }, false

local function ensure_group(queue)
  if redis.pcall('XPENDING', queue, GROUP).err then
    redis.call('XGROUP', 'CREATE', queue, GROUP, 0, 'MKSTREAM')
  end
end

-- One that was released, else one whose lease has lapsed, else one offered to us, else a new one.
local function next_entry(queue)
  local pending = redis.call('XPENDING', queue, GROUP, '-', '+', 1, NOBODY)[1]
    or (settled and redis.call('XPENDING', queue, GROUP, 'IDLE', LEASE_MS, '-', '+', 1)[1])
    or redis.call('XPENDING', queue, GROUP, '-', '+', 1, 'offer:' .. worker)[1]
  if pending then
    return redis.call('XCLAIM', queue, GROUP, worker, 0, pending[1])[1]
  end
  local read = redis.call('XREADGROUP', 'GROUP', GROUP, worker, 'COUNT', 1, 'STREAMS', queue, '>')
  return read and read[1][2][1]
end

-- A sequence whose worker died before it logged a token is a suspect: it is next run alone, on trial.
-- Dying on trial is a strike. Says whether that has failed the job.
local function strikes_out(id, index, logged)
  local job, strikes_field = KEY.JOB .. id, 'strikes:' .. index
  local old_fence, inherited, strikes = unpack(redis.call('HMGET', job, 'fence:' .. index, 'inherited:' .. index, strikes_field))
  redis.call('HDEL', job, 'fence:' .. index)
  if not old_fence or logged ~= inherited then
    return false
  end
  local was_on_trial = strikes and true
  strikes = was_on_trial and strikes + 1 or 0
  redis.call('HSET', job, strikes_field, strikes)
  if strikes < MAX_STRIKES then
    return false
  end
  local message = 'The request was given up: ' .. MAX_STRIKES .. ' workers died while running it alone'
  abort_job(id, 'failed', aborted('generation', message))
  return true
end

-- Passes a sequence on, once, to the worker that has its prefix in cache, if that one has room.
local function offered_elsewhere(id, index)
  local preferred = redis.call('HGET', KEY.JOB .. id, 'prefers:' .. index)
  if not preferred or preferred == worker then
    return false
  end
  redis.call('HDEL', KEY.JOB .. id, 'prefers:' .. index)
  local status = redis.call('GET', KEY.WORKER .. preferred)
  if not (status and cmsgpack.unpack(status).accepting) then
    return false
  end
  assign(id, index, 'offer:' .. preferred, LEASE_MS - OFFER_MS)
  return true
end

local function take(id, index, lane, logged)
  local job = KEY.JOB .. id
  local attempt = redis.call('HINCRBY', job, 'claims:' .. index, 1)
  local attempts = math.max(attempt, redis.call('HGET', job, 'attempts'))
  redis.call('HSET', job, 'fence:' .. index, fence, 'inherited:' .. index, logged,
    'status', 'running', 'worker', worker, 'attempts', attempts)
  redis.call('HSETNX', job, 'started', NOW_MS)
  local request, strikes, created, traceparent =
    unpack(redis.call('HMGET', job, 'request:' .. index, 'strikes:' .. index, 'created', 'traceparent'))
  local log = logged ~= '0' and not has_log[id] and redis.call('LRANGE', KEY.LOG .. id, 0, -1) or {}
  has_log[id] = has_log[id] or #log > 0 -- sent once, with the first of a job's sequences to need it
  on_trial = strikes and true
  table.insert(claimed, { id, log, index, lane, request, on_trial and 1 or 0, attempt, created, traceparent })
end

-- Says whether it stopped before the lane was empty.
local function fill(lane, sequences, prefill_tokens, cache_tokens)
  local queue = KEY.QUEUE .. lane
  ensure_group(queue)
  while used.sequences < sequences and used.tokens < prefill_tokens and used.entries < MAX_ENTRIES and not on_trial do
    local entry = next_entry(queue)
    if not entry then
      return false
    end
    used.entries = used.entries + 1
    local id, index = entry[2][2], tonumber(entry[2][4])
    local prompt_length, logged = unpack(redis.call('HMGET', KEY.JOB .. id, 'prompt_length:' .. index, 'logged:' .. index))
    if not logged then -- its job was evicted
      delete_entry(lane, entry[1])
      charge(id, 0)
    elseif not (drop_if_abandoned(id) or strikes_out(id, index, logged) or offered_elsewhere(id, index)) then
      local length = prompt_length + logged
      if used.tokens + length > cache_tokens then
        assign(id, index, NOBODY)
        return true
      end
      take(id, index, lane, logged)
      used.sequences, used.tokens = used.sequences + 1, used.tokens + length
    end
  end
  return true
end

local more = false
for _, lane in ipairs(LANES) do
  local sequences, prefill_tokens, cache_tokens = tonumber(next_argument()), tonumber(next_argument()), tonumber(next_argument())
  -- A lane that is given no room at all is passed over; one that fills up shuts out the next.
  if sequences <= 0 then
    more = more or redis.call('XLEN', KEY.QUEUE .. lane) > 0
  elseif fill(lane, sequences, prefill_tokens, cache_tokens) then
    return { claimed, 1 }
  end
end
return { claimed, more and 1 or 0 }
