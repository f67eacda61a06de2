-- Logs and publishes a worker's new tokens, for each sequence whose fencing token it still holds.
-- Arguments: worker_id, renew (the leases), events (the new ones of all sequences, in order),
--   updates: a row for each sequence, with the parameters of `advance`. This runs for every token, and rows are
--   quicker to decode than maps.
-- Returns, for each sequence, how many tokens its log holds, or GONE if the worker is done with it.

local GONE = -1
local HINT_S = 600

local events = args.events

-- Ends a sequence. `ending` is why it failed, or else the hashes of the prefixes that it leaves in the cache.
local function finish(job_id, index, ending)
  if type(ending) == 'string' then
    abort_job(job_id, 'failed', aborted_event('generation', ending))
    return
  end
  for _, hash in ipairs(ending) do
    redis.call('SET', KEY.HINT .. hash, args.worker_id, 'EX', HINT_S)
  end
  close_sequence(job_id, index)
  local num_open = redis.call('HINCRBY', KEY.JOB .. job_id, 'open', -1)
  if num_open == 0 then
    end_job(job_id, 'completed')
  end
end

-- Raises a job's charge if it has outgrown what was reserved for it.
local function charge_for_growth(job_id)
  local bytes, request_bytes = unpack(redis.call('HMGET', KEY.JOB .. job_id, 'bytes', 'request_bytes'))
  local total = bytes + (request_bytes or 0)
  local account = account_of(job_id)
  if total > charged_bytes(job_id, account) then
    charge(job_id, total, account)
  end
end

local function end_trial_if_passed(job, index, num_logged)
  local trial_end = redis.call('HGET', job, 'trial_end:' .. index) or 0
  if num_logged >= tonumber(trial_end) then
    redis.call('HDEL', job, 'strikes:' .. index, 'trial_end:' .. index)
  end
end

-- Stores one sequence's `count` new tokens, which start at `position` in its output and at `first_event` in `events`.
-- `ending` is nil while the sequence runs.
local function advance(first_event, job_id, index, fence, position, count, ending)
  local job = KEY.JOB .. job_id
  local current_fence, num_logged, bytes, strikes =
    unpack(redis.call('HMGET', job, 'fence:' .. index, 'logged:' .. index, 'bytes', 'strikes:' .. index))
  if current_fence ~= fence then
    return GONE
  end
  if args.renew and cancel_if_abandoned(job_id) then
    return GONE
  end

  -- The log is ahead of `position` if this call is a repeat, and behind it if Redis lost its last writes.
  num_logged = tonumber(num_logged)
  local num_repeated = num_logged - position
  local has_gap = num_repeated < 0
  if not has_gap and num_repeated < count then
    bytes = bytes + log_events(job_id, events, first_event + num_repeated, first_event + count - 1)
    num_logged = position + count
    redis.call('HSET', job, 'logged:' .. index, num_logged, 'bytes', bytes)
    if strikes then
      end_trial_if_passed(job, index, num_logged)
    end
  end

  if ending and not has_gap then
    finish(job_id, index, ending)
    return GONE
  end
  if args.renew then
    assign(job_id, index, args.worker_id)
    charge_for_growth(job_id)
  end
  return num_logged
end

local results = {}
local first_event = 1
for number, update in ipairs(args.updates) do
  local job_id, index, fence, position, count, ending = unpack(update, 1, 6)
  results[number] = advance(first_event, job_id, index, fence, position, count, ending)
  first_event = first_event + count
end
return results
