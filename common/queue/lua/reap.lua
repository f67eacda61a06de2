-- Releases the leases of the workers whose connection has closed, and takes them off the list.
-- Each worker subscribes to a channel of its own, on which nothing is sent. If one is alive after all, its fences
-- keep it from writing to a sequence that has moved, and its next heartbeat lists it again.
-- Arguments: worker_id (the caller).
-- Returns how many other workers are connected.

local MAX_LEASES = 10000 -- of one worker in one lane. Any more lapse as usual

local function is_connected(worker_id)
  return has_subscriber(KEY.PRESENCE .. worker_id)
end

-- The fences stay, so that claim.lua counts a death.
local function release_leases(worker_id, queue)
  for _, pending in ipairs(redis.pcall('XPENDING', queue, GROUP, '-', '+', MAX_LEASES, worker_id)) do
    redis.call('XCLAIM', queue, GROUP, NOBODY, 0, pending[1], 'JUSTID')
  end
end

local function reap(worker_id)
  for _, lane in ipairs(LANES) do
    release_leases(worker_id, KEY.QUEUE .. lane)
  end
  unlist_worker(worker_id)
  wake_workers()
end

if not is_connected(args.worker_id) then -- what cut the caller off may have cut off the others too
  return 0
end
redis.call('SADD', KEY.CONNECTED, args.worker_id)
for _, worker_id in ipairs(redis.call('SMEMBERS', KEY.CONNECTED)) do
  if not is_connected(worker_id) then
    reap(worker_id)
  end
end
return redis.call('SCARD', KEY.CONNECTED) - 1
