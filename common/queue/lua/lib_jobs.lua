-- A job's log, its stream entries and its end. docs/redis-format.md describes the fields of a job.

local GROUP = 'workers'
local STREAMS = { KEY.QUEUE, KEY.WAITING } -- of each lane. An unfinished sequence is in one of them
local NOBODY = 'nobody' -- the consumer that holds released entries
local SERVED_MS = 5000 -- for which an API's word that it serves a pool holds
local MIN_SERVED_WAIT_S = 86400
local MAX_WAIT_S = 100 * 365 * 86400 -- so that a deadline is a date, whatever --job-ttl is
local DEADLINES_PER_CALL = 500 -- of each lane of a pool that has no worker
local MAX_LINKS = 500 -- of a chain, in one call
local ARRAY_16 = 0xdc -- starts a msgpack array whose length follows in two bytes
local MAX_PUSHED_EVENTS = 1000 -- in one command, since Lua's stack holds only 8,000 values
local MAX_PUBLISHED_BYTES = 65536 -- Redis drops a subscriber, with all its streams, when a few large messages wait for it

-- Returns the job id, the sequence index and any tenant that a stream entry stands for.
local function sequence_of(entry)
  local fields = entry[2] -- 'job', its id, 'sequence', its index, 'tenant', its name
  return fields[2], tonumber(fields[4]), fields[6]
end

-- Builds the message that publishes the last events of a log. `read_message` in logs.py reads it.
-- It names the last event's place, so a reader of version 0.1, which cannot decode several, sees a gap and reads the log.
local function message_of(events, first, last, log_length, bytes)
  if bytes > MAX_PUBLISHED_BYTES then
    return '0 '
  end
  local place = string.format('%d ', log_length)
  if first == last then
    return place .. events[first]
  end
  return place .. struct.pack('>BH', ARRAY_16, last - first + 1) .. table.concat(events, '', first, last)
end

-- Appends the events from `first` to `last` to a job's log, and publishes them together. Returns their size in bytes.
local function log_events(job_id, events, first, last)
  local bytes = 0
  for number = first, last do
    bytes = bytes + #events[number]
  end
  local log_length
  for start = first, last, MAX_PUSHED_EVENTS do
    local stop = math.min(start + MAX_PUSHED_EVENTS - 1, last)
    log_length = redis.call('RPUSH', KEY.LOG .. job_id, unpack(events, start, stop))
  end
  publish(KEY.EVENTS .. job_id, message_of(events, first, last, log_length, bytes))
  return bytes
end

local function account_of(job_id)
  if redis.call('HEXISTS', DIRECT.charges, job_id) == 1 then
    return DIRECT
  end
  return STORED
end

-- Deletes a job that has ended.
local function erase_job(job_id)
  redis.call('UNLINK', KEY.JOB .. job_id, KEY.LOG .. job_id, KEY.IMAGES .. job_id, KEY.INPUT .. job_id)
  redis.call('SREM', KEY.WEBHOOKS, job_id)
  charge(job_id, 0, account_of(job_id))
end

-- Deletes an entry from a lane's stream, if it is there. `stream` is KEY.QUEUE or KEY.WAITING.
local function delete_entry(stream, lane, entry_id, tenant)
  local was_there
  if stream == KEY.WAITING then
    was_there = stop_waiting(lane, tenant, entry_id)
  else -- acknowledging an entry does not delete it, and deleting it does not acknowledge it
    was_there = redis.call('XDEL', stream .. lane, entry_id) == 1
    redis.call('XACK', stream .. lane, GROUP, entry_id)
  end
  if was_there and tenant then
    count_sequences(lane, tenant, -1)
  end
end

-- Takes a sequence out of the queue, and deletes the fields that only an open sequence needs.
local function close_sequence(job_id, index)
  local job = KEY.JOB .. job_id
  local lane, tenant, entry_id, waiting_id =
    unpack(redis.call('HMGET', job, 'lane', 'tenant', 'entry:' .. index, 'waiting:' .. index))
  if not entry_id and not waiting_id then
    return
  end
  delete_entry(entry_id and KEY.QUEUE or KEY.WAITING, lane, entry_id or waiting_id, tenant)
  local fields = { 'entry:', 'waiting:', 'fence:', 'request:', 'inherited:', 'prefers:', 'repeats:' }
  for number, field in ipairs(fields) do
    fields[number] = field .. index
  end
  redis.call('HDEL', job, unpack(fields))
end

-- Keeps a job that has ended for at least this long from now.
local function keep_job(job_id, ttl_s)
  if redis.call('EXPIRE', KEY.JOB .. job_id, ttl_s, 'GT') == 1 then
    redis.call('EXPIRE', KEY.LOG .. job_id, ttl_s)
    redis.call('EXPIRE', KEY.INPUT .. job_id, ttl_s)
    redis.call('ZADD', STORED.expiries, NOW_MS + 1000 * ttl_s, job_id)
  end
end

-- Keeps the jobs that one goes on from for as long as itself.
local function keep_chain(job_id, ttl_s)
  for _ = 1, MAX_LINKS do
    job_id = redis.call('HGET', KEY.JOB .. job_id, 'previous')
    if not job_id then
      return
    end
    keep_job(job_id, ttl_s)
  end
end

-- Gives a job its final status, starts its time to live, and notes any webhook as owed.
local function end_job(job_id, status)
  local job = KEY.JOB .. job_id
  local ttl_s, bytes, webhook = unpack(redis.call('HMGET', job, 'ttl', 'bytes', 'webhook'))
  redis.call('HSET', job, 'status', status, 'ended', NOW_MS)
  redis.call('HDEL', job, 'shared')
  redis.call('UNLINK', KEY.IMAGES .. job_id)
  redis.call('EXPIRE', job, ttl_s)
  redis.call('EXPIRE', KEY.LOG .. job_id, ttl_s)
  redis.call('EXPIRE', KEY.INPUT .. job_id, ttl_s)
  keep_chain(job_id, ttl_s)
  publish(KEY.ENDED .. job_id, '')
  local account = account_of(job_id)
  charge(job_id, tonumber(bytes), account)
  redis.call('ZADD', account.expiries, NOW_MS + 1000 * ttl_s, job_id)
  if webhook then
    redis.call('SADD', KEY.WEBHOOKS, job_id)
  end
end

-- Encodes the event that messages.py calls Aborted.
local function aborted_event(error_type, message)
  return cmsgpack.pack({ 'error', error_type, message })
end

-- Closes all of a job's sequences and ends it with a last event, unless it is missing or has ended.
local function abort_job(job_id, status, event)
  local num_sequences, ended = unpack(redis.call('HMGET', KEY.JOB .. job_id, 'size', 'ended'))
  if not num_sequences or ended then
    return
  end
  for index = 0, num_sequences - 1 do
    close_sequence(job_id, index)
  end
  log_events(job_id, { event }, 1, 1)
  end_job(job_id, status)
end

-- Cancels a direct request that no API follows any more, and says whether it did.
local function cancel_if_abandoned(job_id)
  local deadline = redis.call('HGET', KEY.JOB .. job_id, 'watched_until')
  local is_overdue = deadline and tonumber(deadline) < NOW_MS
  if is_overdue and can_trust_deadlines() then
    abort_job(job_id, 'cancelled', aborted_event('cancelled', 'Nobody was waiting for the request'))
    return true
  end
  return false
end

-- Moves a sequence's entry to a consumer, under a lease that is new unless it is given an age.
local function assign(job_id, index, consumer, age_ms)
  local lane, entry_id = unpack(redis.call('HMGET', KEY.JOB .. job_id, 'lane', 'entry:' .. index))
  -- The group may have been lost. The next claim makes it again.
  redis.pcall('XCLAIM', KEY.QUEUE .. lane, GROUP, consumer, 0, entry_id, 'IDLE', age_ms or 0, 'JUSTID')
end

-- Returns how many of a lane's sequences no worker has read, and for how long the oldest has waited.
local function measure_unclaimed(lane)
  local queue = KEY.QUEUE .. lane
  local num_claimed = 0
  local last_delivered_id = '0-0'
  local group = redis.pcall('XINFO', 'GROUPS', queue)[1]
  if group then
    num_claimed = group[6]
    last_delivered_id = group[8]
  end

  local age_ms = 0
  local oldest = redis.call('XRANGE', queue, '(' .. last_delivered_id, '+', 'COUNT', 1)[1]
    or redis.call('XRANGE', KEY.WAITING .. lane, '-', '+', 'COUNT', 1)[1]
  if oldest then
    local added_ms = string.match(oldest[1], '%d+') -- an entry's id starts with its time
    age_ms = NOW_MS - added_ms
  end
  return lane_depth(lane) - num_claimed, age_ms
end

-- Says whether some API has lately said that it serves this pool's model.
local function is_served_by_api()
  return NOW_MS - (redis.call('HGET', KEY.POOL, 'served_at') or 0) < SERVED_MS
end

-- Returns when a job fails if its pool stays without workers.
local function unserved_deadline(job_id)
  local created_ms, ttl_s = unpack(redis.call('HMGET', KEY.JOB .. job_id, 'created', 'ttl'))
  local unserved_since, served_at = unpack(redis.call('HMGET', KEY.POOL, 'unserved_since', 'served_at'))
  ttl_s = math.min(ttl_s or 0, MAX_WAIT_S)
  local waiting_since = math.max(created_ms or 0, unserved_since or NOW_MS)
  if is_served_by_api() then -- the workers may have been scaled to zero, and be slow to come
    return waiting_since + 1000 * math.max(ttl_s, MIN_SERVED_WAIT_S)
  end
  return math.max(waiting_since, served_at or 0) + 1000 * ttl_s
end
