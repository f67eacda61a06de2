-- Gives a worker as many sequences as its budgets allow, each under a lease and a fencing token.
-- Arguments: worker_id, fence, budgets (by lane: sequences, prefill_tokens, cache_tokens),
--   has_shared (the jobs whose shared values the worker has: each one's time of creation, by its id).
-- Returns: claims (see `take`), lanes_left (those in which more may be waiting).

local MAX_STRIKES = 3
local SUSPECT_DEATHS = 3
local MAX_DEATHS = 10
local TRIAL_TOKENS = 16
local RESERVATION_MS = 750 -- how long a worker has first call on a sequence whose prefix it holds
local MAX_RESERVED = 4 -- for one worker, where tenants take turns: a reserved sequence has had its turn
local RESERVED_FOR = 'offer:' -- with a worker's id, the consumer that holds such sequences
local MAX_ENTRIES = 1000 -- looked at in one call, which blocks Redis

local worker_id = args.worker_id
local may_take_lapsed = can_trust_deadlines()

-- What this call has done so far, in all lanes together.
local claims = {}
local num_tokens = 0
local num_entries = 0
local has_suspect = false
local has_shared = args.has_shared

local function ensure_group(queue)
  if redis.pcall('XPENDING', queue, GROUP).err then
    redis.call('XGROUP', 'CREATE', queue, GROUP, 0, 'MKSTREAM')
  end
end

local function first_held_by(queue, consumer)
  return redis.call('XPENDING', queue, GROUP, '-', '+', 1, consumer)[1]
end

local function first_lapsed(queue)
  if not may_take_lapsed then
    return nil
  end
  return redis.call('XPENDING', queue, GROUP, 'IDLE', LEASE_MS, '-', '+', 1)[1]
end

-- Moves a sequence of the tenant whose turn it is into the lane's stream. Says whether any was waiting.
local function give_turn(lane)
  local tenant = redis.call('ZRANGE', KEY.TURNS .. lane, 0, 0)[1]
  if not tenant then
    return false
  end
  local waiting = redis.call('XRANGE', line_key(lane, tenant), '-', '+', 'COUNT', 1)[1]
  local job_id, index = sequence_of(waiting)
  stop_waiting(lane, tenant, waiting[1])
  local entry_id = redis.call('XADD', KEY.QUEUE .. lane, '*', 'job', job_id, 'sequence', index, 'tenant', tenant)
  local job = KEY.JOB .. job_id
  if redis.call('HDEL', job, 'waiting:' .. index) == 1 then -- or else the job was evicted
    redis.call('HSET', job, 'entry:' .. index, entry_id)
  end
  return true
end

local function lease_new_entry(queue)
  local streams = redis.call('XREADGROUP', 'GROUP', GROUP, worker_id, 'COUNT', 1, 'STREAMS', queue, '>')
  return streams and streams[1][2][1]
end

-- Leases the next entry: a released one, else one whose lease has lapsed, else one reserved for us, else a new one.
local function lease_next_entry(lane)
  local queue = KEY.QUEUE .. lane
  local pending = first_held_by(queue, NOBODY) or first_lapsed(queue) or first_held_by(queue, RESERVED_FOR .. worker_id)
  if pending then
    local entry_id = pending[1]
    return redis.call('XCLAIM', queue, GROUP, worker_id, 0, entry_id)[1]
  end
  local entry = lease_new_entry(queue)
  if not entry and give_turn(lane) then
    entry = lease_new_entry(queue)
  end
  return entry
end

-- Describes the sequence that an entry stands for. If its job was evicted, deletes the entry and returns nil.
local function read_sequence(lane, entry)
  local job_id, index, tenant = sequence_of(entry)
  local job = KEY.JOB .. job_id
  local prompt_length, num_logged = unpack(redis.call('HMGET', job, 'prompt_length:' .. index, 'logged:' .. index))
  if not num_logged then
    delete_entry(KEY.QUEUE, lane, entry[1], tenant)
    charge(job_id, 0, account_of(job_id))
    return nil
  end
  return {
    job_id = job_id,
    job = job,
    index = index,
    lane = lane,
    tenant = tenant,
    prompt_length = tonumber(prompt_length),
    num_logged = tonumber(num_logged),
    num_tokens = prompt_length + num_logged,
  }
end

local function give_up(sequence, why)
  abort_job(sequence.job_id, 'failed', aborted_event('generation', 'The request was given up: ' .. why))
end

-- Counts the death of a sequence's last worker, if that died. Says whether the job has been failed for it.
-- A sequence is a suspect if it logged no token on that worker, or has lost several. It is then on trial: it runs
-- alone for some tokens, so that a death meanwhile, a strike, is its own doing. No progress lowers its count of deaths.
local function fail_if_deadly(sequence)
  local job = sequence.job
  local index = sequence.index
  -- A worker that releases a sequence deletes its fence, so one that is left is a dead worker's.
  if redis.call('HDEL', job, 'fence:' .. index) == 0 then
    return false
  end
  local num_deaths = redis.call('HINCRBY', job, 'deaths:' .. index, 1)
  if num_deaths >= MAX_DEATHS then
    give_up(sequence, MAX_DEATHS .. ' workers died while running it')
    return true
  end

  local was_on_trial = redis.call('HEXISTS', job, 'strikes:' .. index) == 1
  if was_on_trial and redis.call('HINCRBY', job, 'strikes:' .. index, 1) >= MAX_STRIKES then
    give_up(sequence, MAX_STRIKES .. ' workers died while running it alone')
    return true
  end

  local made_progress = sequence.num_logged > tonumber(redis.call('HGET', job, 'inherited:' .. index))
  if num_deaths >= SUSPECT_DEATHS then
    redis.call('HSETNX', job, 'strikes:' .. index, 0)
    redis.call('HSET', job, 'trial_end:' .. index, sequence.num_logged + TRIAL_TOKENS)
  elseif not made_progress then
    redis.call('HSETNX', job, 'strikes:' .. index, 0)
  end
  return false
end

local function is_accepting(other_id)
  local status = redis.call('GET', KEY.WORKER .. other_id)
  return status and cmsgpack.unpack(status).accepting
end

local function has_many_reserved(other_id, lane)
  local reserved = redis.call('XPENDING', KEY.QUEUE .. lane, GROUP, '-', '+', MAX_RESERVED, RESERVED_FOR .. other_id)
  return #reserved == MAX_RESERVED
end

-- Reserves a sequence for another worker that has its prefix in cache, and says whether it did. This is tried once.
local function reserve_for_preferred_worker(sequence)
  local field = 'prefers:' .. sequence.index
  local preferred_id = redis.call('HGET', sequence.job, field)
  if not preferred_id or preferred_id == worker_id then
    return false
  end
  redis.call('HDEL', sequence.job, field)
  if not is_accepting(preferred_id) or (sequence.tenant and has_many_reserved(preferred_id, sequence.lane)) then
    return false
  end
  assign(sequence.job_id, sequence.index, RESERVED_FOR .. preferred_id, LEASE_MS - RESERVATION_MS)
  return true
end

-- Deals with a sequence that this worker should not run, and says whether it was one.
local function divert(sequence)
  if cancel_if_abandoned(sequence.job_id) then
    return true
  end
  if fail_if_deadly(sequence) then
    return true
  end
  return reserve_for_preferred_worker(sequence)
end

-- Returns the values that a job's sequences share, unless the worker has them or there are none.
local function shared_to_send(sequence, created_ms)
  if has_shared[sequence.job_id] == created_ms then
    return false
  end
  has_shared[sequence.job_id] = created_ms
  return redis.call('HGET', sequence.job, 'shared')
end

-- Returns for how many more tokens a sequence must run alone.
local function trial_tokens(sequence)
  local strikes, trial_end =
    unpack(redis.call('HMGET', sequence.job, 'strikes:' .. sequence.index, 'trial_end:' .. sequence.index))
  if not strikes then
    return 0
  end
  return math.max(1, (trial_end or 0) - sequence.num_logged)
end

-- Counts a prompt for its tenant. It counts once, however many choices it has.
local function count_prompt(sequence)
  local model, repeats_prompt = unpack(redis.call('HMGET', sequence.job, 'model', 'repeats:' .. sequence.index))
  if repeats_prompt then
    return
  end
  count_usage(sequence.tenant, model, 'prompt_tokens', sequence.prompt_length)
  if sequence.tenant then
    add_service(sequence.lane, sequence.tenant, PROMPT_TOKEN_COST * sequence.prompt_length)
  end
end

-- Records that a sequence is this worker's, and adds it to the claims.
local function take(sequence)
  local job = sequence.job
  local index = sequence.index
  local attempt = redis.call('HINCRBY', job, 'claims:' .. index, 1)
  local most_attempts = math.max(attempt, redis.call('HGET', job, 'attempts'))
  redis.call('HSET', job,
    'fence:' .. index, args.fence,
    'inherited:' .. index, sequence.num_logged,
    'status', 'running',
    'worker', worker_id,
    'attempts', most_attempts)
  redis.call('HSETNX', job, 'started', NOW_MS)
  if attempt == 1 then
    count_prompt(sequence)
  end

  local request, created_ms, traceparent = unpack(redis.call('HMGET', job, 'request:' .. index, 'created', 'traceparent'))
  local num_trial_tokens = trial_tokens(sequence)
  has_suspect = num_trial_tokens > 0
  num_tokens = num_tokens + sequence.num_tokens
  table.insert(claims, named({
    job_id = sequence.job_id,
    index = index,
    lane = sequence.lane,
    tenant = sequence.tenant or DEFAULT_TENANT,
    request = request,
    shared = shared_to_send(sequence, created_ms),
    num_logged = sequence.num_logged,
    trial_tokens = num_trial_tokens,
    attempt = attempt,
    created_ms = created_ms,
    traceparent = traceparent,
  }))
end

local function may_take_more(budget)
  if has_suspect or num_entries >= MAX_ENTRIES then
    return false
  end
  return #claims < budget.sequences and num_tokens < budget.prefill_tokens
end

-- Claims sequences from a lane while the budget lasts, and says whether it reached the lane's end.
local function claim_from(lane, budget)
  ensure_group(KEY.QUEUE .. lane)
  while may_take_more(budget) do
    local entry = lease_next_entry(lane)
    if not entry then
      return true
    end
    num_entries = num_entries + 1
    local sequence = read_sequence(lane, entry)
    if sequence and not divert(sequence) then
      if num_tokens + sequence.num_tokens > budget.cache_tokens then
        assign(sequence.job_id, sequence.index, NOBODY)
        return false
      end
      take(sequence)
    end
  end
  return false
end

local lanes_left = {}
local is_shut_out = false
for _, lane in ipairs(LANES) do
  local budget = args.budgets[lane]
  if is_shut_out or budget.sequences <= 0 then -- a lane with no budget at all is passed over
    if lane_depth(lane) > 0 then
      table.insert(lanes_left, lane)
    end
  elseif not claim_from(lane, budget) then -- but one that uses up its budget shuts out the next
    table.insert(lanes_left, lane)
    is_shut_out = true
  end
end
return named({ claims = claims, lanes_left = lanes_left })
