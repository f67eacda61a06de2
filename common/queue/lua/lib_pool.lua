-- The clock, the channels, the pool's workers and its heartbeat.

local clock = redis.call('TIME')
local NOW_S = clock[1]
local NOW_MS = NOW_S * 1000 + math.floor(clock[2] / 1000)

local function publish(channel, message)
  if IS_CLUSTER then
    redis.call('SPUBLISH', channel, message)
  else
    redis.call('PUBLISH', channel, message)
  end
end

local function has_subscriber(channel)
  if IS_CLUSTER then
    return redis.call('PUBSUB', 'SHARDNUMSUB', channel)[2] > 0
  end
  return redis.call('PUBSUB', 'NUMSUB', channel)[2] > 0
end

local function num_live_workers()
  return redis.call('ZCOUNT', KEY.WORKERS, NOW_MS, '+inf')
end

local function unlist_worker(worker_id)
  redis.call('DEL', KEY.WORKER .. worker_id)
  redis.call('ZREM', KEY.WORKERS, worker_id)
  redis.call('SREM', KEY.CONNECTED, worker_id)
  redis.call('SREM', KEY.DRAINING, worker_id)
end

local function wake_workers()
  publish(KEY.WAKE, '')
end

-- Records that Redis is being reached, and since when without a break.
local function record_heartbeat()
  local last_beat = redis.call('HGET', KEY.POOL, 'last_beat')
  if not last_beat or NOW_MS - last_beat >= LEASE_MS / 2 then
    redis.call('HSET', KEY.POOL, 'beating_since', NOW_MS)
  end
  redis.call('HSET', KEY.POOL, 'last_beat', NOW_MS)
end

-- Says whether Redis has been reached without a break for the length of a lease.
-- After an outage every lease and watch looks lapsed, so their owners get that long to renew them.
local function can_trust_deadlines()
  local last_beat, beating_since = unpack(redis.call('HMGET', KEY.POOL, 'last_beat', 'beating_since'))
  if not last_beat then
    return false
  end
  return NOW_MS - last_beat < LEASE_MS / 2 and NOW_MS - beating_since > LEASE_MS
end
