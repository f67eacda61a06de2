-- Logs, publishes and counts a worker's new tokens, for each sequence whose fencing token it still holds.
-- Arguments: worker_id, renew (the leases), events (the new ones of all sequences, in order),
--   updates: a row for each sequence, with the parameters of `advance`. This runs for every token, and rows are
--   quicker to decode than maps.
-- Returns, for each sequence, how many tokens its log holds, or GONE if the worker is done with it.

local GONE = -1
local HINT_S = 600

local events = args.events
local outputs = {} -- this call's tokens, by tenant, lane and model, so that each sum costs Redis one write

local function note_output(tenant, lane, model, num_tokens)
  local key = (tenant or '') .. ' ' .. lane .. ' ' .. (model or '')
  outputs[key] = outputs[key] or { tenant = tenant, lane = lane, model = model, num_tokens = 0 }
  outputs[key].num_tokens = outputs[key].num_tokens + num_tokens
end

local function count_output(output)
  count_usage(output.tenant, output.model, 'output_tokens', output.num_tokens)
  if output.tenant then
    redis.call('HINCRBY', KEY.TENANT_OUTPUT, output.tenant, output.num_tokens)
    add_service(output.lane, output.tenant, OUTPUT_TOKEN_COST * output.num_tokens)
  end
end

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
local function advance(first_event, job_id, index, fence, position, count, num_cached, ending)
  local job = KEY.JOB .. job_id
  local current_fence, num_logged, strikes, bytes, tenant, lane, model, no_output = unpack(redis.call('HMGET', job,
    'fence:' .. index, 'logged:' .. index, 'strikes:' .. index, 'bytes', 'tenant', 'lane', 'model', 'no_output'))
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
    if not no_output then
      note_output(tenant, lane, model, count - num_repeated)
    end
    if strikes then
      end_trial_if_passed(job, index, num_logged)
    end
  end

  if ending and not has_gap then
    if redis.call('HEXISTS', job, 'repeats:' .. index) == 0 then
      count_usage(tenant, model, 'cached_tokens', num_cached)
    end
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
  local job_id, index, fence, position, count, num_cached, ending = unpack(update, 1, 7)
  results[number] = advance(first_event, job_id, index, fence, position, count, num_cached, ending)
  first_event = first_event + count
end
for _, output in pairs(outputs) do
  count_output(output)
end
return results
