-- Lists the newest jobs, some of those that workers hold, and some that the caller names.
-- Arguments: owners (the tenants whose jobs are listed), followed_ids, fields, num_events (to return of each log),
--   num_scanned (claims to look at in each lane), num_claimed (jobs to list of each lane), num_lines (of each batch).
-- Returns jobs, lines (of batches) and followed. Each item has job_id, values (of those fields), log_length, log_end.

local job_ids = {}
local line_ids = {}
local is_seen = {}
local is_owner = {}
for _, owner in ipairs(args.owners) do
  is_owner[owner] = true
  for _, job_id in ipairs(redis.call('LRANGE', index_key(KEY.RECENT, owner), 0, -1)) do
    is_seen[job_id] = true
    table.insert(job_ids, job_id)
  end
end

local function is_owned(job_id)
  local status, tenant = unpack(redis.call('HMGET', KEY.JOB .. job_id, 'status', 'tenant'))
  return status and is_owner[tenant or DEFAULT_TENANT]
end

-- Returns the ids of a lane's claimed jobs that have not been seen yet, oldest first.
local function other_claimed_jobs(queue)
  local claimed = {}
  for _, pending in ipairs(redis.pcall('XPENDING', queue, GROUP, '-', '+', args.num_scanned)) do
    local entry_id = pending[1]
    local entry = redis.call('XRANGE', queue, entry_id, entry_id)[1]
    local job_id = entry and sequence_of(entry)
    if job_id and not is_seen[job_id] and is_owned(job_id) then
      is_seen[job_id] = true
      table.insert(claimed, job_id)
    end
  end
  return claimed
end

-- Each batch has a quota of its own, so that its lines crowd out nothing else.
local function add_claimed_jobs(queue)
  local num_jobs = 0
  local num_lines = {}
  for _, job_id in ipairs(other_claimed_jobs(queue)) do
    local batch_id = redis.call('HGET', KEY.JOB .. job_id, 'batch')
    if batch_id then
      num_lines[batch_id] = (num_lines[batch_id] or 0) + 1
      if num_lines[batch_id] <= args.num_lines then
        table.insert(line_ids, job_id)
      end
    elseif num_jobs < args.num_claimed then
      num_jobs = num_jobs + 1
      table.insert(job_ids, job_id)
    end
  end
end

-- A prompt's scores or some vectors can make one event megabytes long, so such a job is listed without its text.
local function log_end(job_id)
  if redis.call('HEXISTS', KEY.JOB .. job_id, 'scores_prompt') == 1 then
    return {}
  end
  return redis.call('LRANGE', KEY.LOG .. job_id, -args.num_events, -1)
end

local function describe(job_id)
  return named({
    job_id = job_id,
    values = redis.call('HMGET', KEY.JOB .. job_id, unpack(args.fields)),
    log_length = redis.call('LLEN', KEY.LOG .. job_id),
    log_end = log_end(job_id),
  })
end

-- Describes each job that is still stored, once. An idempotency key can put an id in the recent list twice.
local function describe_all(ids)
  local jobs = {}
  local is_listed = {}
  for _, job_id in ipairs(ids) do
    if not is_listed[job_id] and is_owned(job_id) then
      is_listed[job_id] = true
      table.insert(jobs, describe(job_id))
    end
  end
  return jobs
end

for _, lane in ipairs(LANES) do
  add_claimed_jobs(KEY.QUEUE .. lane)
end
return named({
  jobs = describe_all(job_ids),
  lines = describe_all(line_ids),
  followed = describe_all(args.followed_ids),
})
