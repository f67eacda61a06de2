-- Fails the jobs that have waited too long for a pool that has no worker, a limited number at a time.
-- Arguments: model_id (if the caller serves this pool, else nil).
-- Returns whether the pool is spent: no API serves it, and nothing is left in it.

-- Starts the jobs' wait. It starts anew after a time with no API, or a restart after a weekend would fail them all.
local function note_unserved()
  local unserved_since, swept_at = unpack(redis.call('HMGET', KEY.POOL, 'unserved_since', 'swept_at'))
  if not unserved_since or NOW_MS - swept_at > SERVED_MS then
    redis.call('HSET', KEY.POOL, 'unserved_since', NOW_MS)
  end
  redis.call('HSET', KEY.POOL, 'swept_at', NOW_MS)
end

-- Returns the entries after those of the last sweep, and starts over at the lane's end.
-- Jobs differ in their time to live, so an overdue one may be anywhere in the lane.
local function next_entries(stream, lane)
  local cursor = (stream == KEY.WAITING and 'swept_waiting_to:' or 'swept_to:') .. lane
  local last_id = redis.call('HGET', KEY.POOL, cursor) or '0'
  local entries = redis.call('XRANGE', stream .. lane, '(' .. last_id, '+', 'COUNT', DEADLINES_PER_CALL)
  if #entries == DEADLINES_PER_CALL then
    redis.call('HSET', KEY.POOL, cursor, entries[#entries][1])
  else
    redis.call('HDEL', KEY.POOL, cursor)
  end
  return entries
end

local function fail_overdue(stream, lane)
  for _, entry in ipairs(next_entries(stream, lane)) do
    local job_id, _, tenant = sequence_of(entry)
    if unserved_deadline(job_id) <= NOW_MS then
      abort_job(job_id, 'failed', aborted_event('unavailable', "No worker served the job's model, so the job expired"))
      delete_entry(stream, lane, entry[1], tenant) -- in case the job was evicted
    end
  end
end

if args.model_id then
  redis.call('HSET', KEY.POOL, 'model_id', args.model_id, 'served_at', NOW_MS)
end
forget_expired()
if num_live_workers() > 0 then
  return false
end

note_unserved()
local num_queued = 0
for _, lane in ipairs(LANES) do
  for _, stream in ipairs(STREAMS) do
    fail_overdue(stream, lane)
  end
  num_queued = num_queued + lane_depth(lane)
end
local is_empty = num_queued == 0 and redis.call('EXISTS', STORED.charges, DIRECT.charges, KEY.WEBHOOKS) == 0
return is_empty and not is_served_by_api()
