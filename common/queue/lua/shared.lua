-- Functions that every script can use. docs/redis-format.md describes the fields of a job.

local GROUP = 'workers'
local NOBODY = 'nobody' -- the consumer that holds released entries
local LANES = { 'interactive', 'background' }

local clock = redis.call('TIME')
local NOW_MS = clock[1] * 1000 + math.floor(clock[2] / 1000)

local argument_number = 0
local function next_argument()
  argument_number = argument_number + 1
  return ARGV[argument_number]
end

local function has_arguments()
  return argument_number < #ARGV
end

local function live_workers()
  return redis.call('ZRANGE', KEY.WORKERS, NOW_MS, '+inf', 'BYSCORE')
end

local function wake_workers()
  redis.call('PUBLISH', KEY.WAKE, '')
end

-- The message is the event's place in the log, from 1, then a space and the event.
local function log_event(id, event)
  local number = redis.call('RPUSH', KEY.LOG .. id, event)
  redis.call('PUBLISH', KEY.EVENTS .. id, number .. ' ' .. event)
end

-- Acknowledging an entry does not delete it, and deleting it does not acknowledge it.
local function delete_entry(lane, entry)
  redis.call('XDEL', KEY.QUEUE .. lane, entry)
  redis.call('XACK', KEY.QUEUE .. lane, GROUP, entry)
end

local function close_sequence(id, index)
  local job = KEY.JOB .. id
  local lane, entry = unpack(redis.call('HMGET', job, 'lane', 'entry:' .. index))
  if entry then
    delete_entry(lane, entry)
    redis.call('HDEL', job, 'entry:' .. index, 'fence:' .. index, 'request:' .. index)
  end
end

local function end_job(id, status)
  local job = KEY.JOB .. id
  local ttl = redis.call('HGET', job, 'ttl')
  redis.call('HSET', job, 'status', status, 'ended', NOW_MS)
  redis.call('EXPIRE', job, ttl)
  redis.call('EXPIRE', KEY.LOG .. id, ttl)
end

local function abort_job(id, status, event)
  local size, ended = unpack(redis.call('HMGET', KEY.JOB .. id, 'size', 'ended'))
  if size and not ended then
    for index = 0, size - 1 do
      close_sequence(id, index)
    end
    log_event(id, event)
    end_job(id, status)
  end
end

-- Cancels a direct request that no API follows any more, and says whether it did.
local function drop_if_abandoned(id)
  local deadline = redis.call('HGET', KEY.JOB .. id, 'watched_until')
  if deadline and tonumber(deadline) < NOW_MS then
    abort_job(id, 'cancelled', cmsgpack.pack({ 'error', 'cancelled', 'Nobody was waiting for the request' }))
    return true
  end
  return false
end

local function holds(id, index, fence)
  return redis.call('HGET', KEY.JOB .. id, 'fence:' .. index) == fence
end

-- Moves a sequence's entry to a consumer, which also starts its lease anew.
local function assign(id, index, consumer)
  local lane, entry = unpack(redis.call('HMGET', KEY.JOB .. id, 'lane', 'entry:' .. index))
  redis.pcall('XCLAIM', KEY.QUEUE .. lane, GROUP, consumer, 0, entry, 'JUSTID') -- the group may be lost
end
