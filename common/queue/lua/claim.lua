-- Gives a worker as many sequences as it has room for. Returns them, and whether more may be waiting.
-- Arguments: worker, fence, settled, then for each lane the room in sequences, prompt tokens and cache tokens.

local worker, fence, settled = next_argument(), next_argument(), next_argument() == '1'
local claimed, used = {}, { sequences = 0, tokens = 0 }

local function ensure_group(queue)
  if redis.pcall('XPENDING', queue, GROUP).err then
    redis.call('XGROUP', 'CREATE', queue, GROUP, 0, 'MKSTREAM')
  end
end

-- One that was released, else one whose lease has lapsed, else a new one.
local function next_entry(queue)
  local pending = redis.call('XPENDING', queue, GROUP, '-', '+', 1, NOBODY)[1]
  if not pending and settled then
    pending = redis.call('XPENDING', queue, GROUP, 'IDLE', LEASE_MS, '-', '+', 1)[1]
  end
  if pending then
    return redis.call('XCLAIM', queue, GROUP, worker, 0, pending[1])[1]
  end
  local read = redis.call('XREADGROUP', 'GROUP', GROUP, worker, 'COUNT', 1, 'STREAMS', queue, '>')
  return read and read[1][2][1]
end

local function take(id, index, lane, logged)
  local job = KEY.JOB .. id
  local attempts = math.max(redis.call('HINCRBY', job, 'claims:' .. index, 1), redis.call('HGET', job, 'attempts'))
  redis.call('HSET', job, 'fence:' .. index, fence, 'status', 'running', 'worker', worker, 'attempts', attempts)
  redis.call('HSETNX', job, 'started', NOW_MS)
  local log = logged > 0 and redis.call('LRANGE', KEY.LOG .. id, 0, -1) or {}
  table.insert(claimed, { id, index, lane, redis.call('HGET', job, 'request:' .. index), log })
end

-- Says whether it stopped for want of room.
local function fill(lane, sequences, prefill_tokens, cache_tokens)
  local queue = KEY.QUEUE .. lane
  ensure_group(queue)
  while used.sequences < sequences and used.tokens < prefill_tokens do
    local entry = next_entry(queue)
    if not entry then
      return false
    end
    local id, index = entry[2][2], tonumber(entry[2][4])
    local prompt_length, logged = unpack(redis.call('HMGET', KEY.JOB .. id, 'prompt_length:' .. index, 'logged:' .. index))
    if not logged then
      delete_entry(lane, entry[1]) -- its job was evicted
    elseif not (settled and drop_if_abandoned(id)) then
      local length = prompt_length + logged
      if used.tokens + length > cache_tokens then
        assign(id, index, NOBODY)
        return true
      end
      take(id, index, lane, tonumber(logged))
      used.sequences, used.tokens = used.sequences + 1, used.tokens + length
    end
  end
  return true
end

for _, lane in ipairs(LANES) do
  if fill(lane, tonumber(next_argument()), tonumber(next_argument()), tonumber(next_argument())) then
    return { claimed, 1 }
  end
end
return { claimed, 0 }
