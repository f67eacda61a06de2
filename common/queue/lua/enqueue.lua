-- Adds a job, and a stream entry for each of its sequences.
-- Returns 'added', 'full' (the lane), 'no space' (in the store), 'again' if another call may make enough space,
-- or the tenant's limit that it would exceed: 'tenant sequences', 'tenant bytes', or 'too large' even for itself alone.
-- Arguments: job_id, lane, reply_format, ttl_s, webhook_url (or ''), traceparent, batch_id (or nil), is_direct,
--   tenant, weight (nil if it takes no turns), model, has_output, tenant_byte_limit (or nil),
--   max_tenant_sequences, max_tenant_bytes (or nil): what other partitions leave of its limits,
--   scores_prompt, request_bytes, output_bytes (an estimate), max_sequences, max_bytes,
--   sequences (each with its prompt_length, prefix_hashes and repeats_prompt), requests (one for each sequence),
--   shared (or ''),
--   staged_id (optional): a staged list that has the pieces of its images,
--   input_bytes: of the input that it keeps, which is `input` or the list staged_input_id, previous_id (or nil).

local JOB_BYTES = 1024 -- of a job's keys and fields
local SEQUENCE_BYTES = 128 -- of each sequence's fields
local DIRECT_SHARE = 0.25 -- of max_bytes: direct requests have this much however full the store is
local MAX_SCANNED = 1000 -- direct requests looked at in one call, which blocks Redis
local NUM_RECENT = 12

local job_id = args.job_id
local job = KEY.JOB .. job_id
local tenant = args.tenant
local takes_turns = args.weight ~= nil
local num_sequences = #args.sequences
local lasting_bytes = JOB_BYTES + SEQUENCE_BYTES * num_sequences + #args.reply_format + #args.webhook_url
  + args.input_bytes
local reserved_bytes = lasting_bytes + args.request_bytes + args.output_bytes
local account = args.is_direct and args.input_bytes == 0 and DIRECT or STORED

-- Each tenant has the whole of a lane's limit, so that none fills the lane for the others.
local function num_held_sequences()
  if takes_turns then
    return tonumber(redis.call('HGET', KEY.TENANT_SEQUENCES .. args.lane, tenant) or 0)
  end
  return redis.call('XLEN', KEY.QUEUE .. args.lane)
end

local function lane_is_full(num_held)
  local limit = args.max_sequences
  if args.lane == 'interactive' then
    limit = limit * math.max(1, num_live_workers())
  end
  -- A job is let into an empty lane whatever its size, or it could never run.
  return num_held > 0 and num_held + num_sequences > limit
end

local function store_has_space()
  if used_bytes(account) == 0 then -- as with an empty lane
    return true
  end
  if account == DIRECT and used_bytes(DIRECT) + reserved_bytes <= DIRECT_SHARE * args.max_bytes then
    return true
  end
  return used_bytes(STORED) + used_bytes(DIRECT) + reserved_bytes <= args.max_bytes
end

-- Erases ended direct requests that nobody follows, until the job fits or it has done its share. Returns how many.
local function make_space()
  local num_erased = 0
  for _, other_id in ipairs(redis.call('ZRANGE', DIRECT.expiries, 0, MAX_SCANNED - 1)) do
    local ended, watched_until = unpack(redis.call('HMGET', KEY.JOB .. other_id, 'ended', 'watched_until'))
    if ended and tonumber(watched_until) < NOW_MS then
      erase_job(other_id)
      num_erased = num_erased + 1
      if store_has_space() or num_erased == MAX_FORGOTTEN then
        break
      end
    end
  end
  return num_erased
end

-- Returns the worker that has the longest of these prefixes in its cache, if any is known.
-- A hint is used up by the one request that follows it, so a popular prefix does not crowd one worker.
local function hinted_worker(prefix_hashes)
  for _, hash in ipairs(prefix_hashes) do
    local worker_id = redis.call('GETDEL', KEY.HINT .. hash)
    if worker_id then
      return worker_id
    end
  end
  return nil
end

-- Gives the job its images and its kept input. It comes first, since it fails if Redis has lost a staged list.
local function add_lists()
  local staged_ids = { [KEY.IMAGES] = args.staged_id, [KEY.INPUT] = args.staged_input_id }
  for _, staged_id in pairs(staged_ids) do
    redis.call('RENAME', KEY.STAGED .. staged_id, KEY.STAGED .. staged_id) -- changes nothing, unless it fails
  end
  for list, staged_id in pairs(staged_ids) do
    redis.call('RENAME', KEY.STAGED .. staged_id, list .. job_id)
    redis.call('PERSIST', list .. job_id)
  end
  if args.input ~= '' then
    redis.call('RPUSH', KEY.INPUT .. job_id, args.input)
  end
end

local function add_job()
  redis.call('HSET', job,
    'status', 'queued',
    'lane', args.lane,
    'dialect', args.reply_format,
    'ttl', args.ttl_s,
    'created', NOW_MS,
    'size', num_sequences,
    'open', num_sequences,
    'attempts', 0,
    'traceparent', args.traceparent,
    'bytes', lasting_bytes,
    'request_bytes', args.request_bytes,
    'model', args.model)
  if takes_turns then
    redis.call('HSET', job, 'tenant', tenant)
    redis.call('HSET', KEY.WEIGHTS, tenant, args.weight)
    count_sequences(args.lane, tenant, num_sequences)
  end
  if account == STORED then
    set_owner(job_id, tenant)
  end
  charge(job_id, reserved_bytes, account)
  if args.is_direct then
    redis.call('HSET', job, 'watched_until', NOW_MS + WATCH_MS)
  end
  if account == DIRECT then
    redis.call('ZADD', DIRECT.expiries, NOW_MS + 1000 * args.ttl_s, job_id)
  else
    redis.call('ZREM', STORED.expiries, job_id) -- an idempotency key may bring back the id of a job that has expired
  end
  if args.previous_id then
    redis.call('HSET', job, 'previous', args.previous_id)
  end
  if args.shared ~= '' then
    redis.call('HSET', job, 'shared', args.shared)
  end
  if args.scores_prompt then
    redis.call('HSET', job, 'scores_prompt', 1)
  end
  if not args.has_output then
    redis.call('HSET', job, 'no_output', 1)
  end
  if args.webhook_url ~= '' then
    redis.call('HSET', job, 'webhook', args.webhook_url)
  end
end

local function add_sequence(index, sequence, request)
  if takes_turns then
    redis.call('HSET', job, 'waiting:' .. index, start_waiting(args.lane, tenant, job_id, index))
  else
    local entry_id = redis.call('XADD', KEY.QUEUE .. args.lane, '*', 'job', job_id, 'sequence', index)
    redis.call('HSET', job, 'entry:' .. index, entry_id)
  end
  if sequence.repeats_prompt then
    redis.call('HSET', job, 'repeats:' .. index, 1)
  end
  redis.call('HSET', job,
    'logged:' .. index, 0,
    'prompt_length:' .. index, sequence.prompt_length,
    'request:' .. index, request)
  local worker_id = hinted_worker(sequence.prefix_hashes)
  if worker_id then
    redis.call('HSET', job, 'prefers:' .. index, worker_id)
  end
end

if redis.call('EXISTS', job) == 1 then -- sent again
  return 'added'
end
if args.tenant_byte_limit and account == STORED and reserved_bytes > args.tenant_byte_limit then
  return 'too large'
end
local num_held = num_held_sequences()
if args.max_tenant_sequences and num_held + num_sequences > args.max_tenant_sequences then
  return 'tenant sequences'
end
if lane_is_full(num_held) then
  return 'full'
end
local num_freed = forget_expired()
if args.max_tenant_bytes and account == STORED and tenant_bytes(tenant) + reserved_bytes > args.max_tenant_bytes then
  return num_freed > 0 and 'again' or 'tenant bytes'
end
if not store_has_space() then
  num_freed = num_freed + make_space()
end
if not store_has_space() then
  return num_freed > 0 and 'again' or 'no space'
end

add_lists()
add_job()
for number, sequence in ipairs(args.sequences) do
  add_sequence(number - 1, sequence, args.requests[number])
end
if args.batch_id then
  redis.call('HSET', job, 'batch', args.batch_id)
else
  local recent = index_key(KEY.RECENT, tenant)
  redis.call('LPUSH', recent, job_id)
  redis.call('LTRIM', recent, 0, NUM_RECENT - 1)
  if not args.is_direct then
    redis.call('ZADD', index_key(KEY.JOBS, tenant), NOW_MS, job_id)
  end
end
redis.call('SADD', KEY.TENANTS, tenant)
count_usage(tenant, args.model, 'requests', 1)
wake_workers()
return 'added'
