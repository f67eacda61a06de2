-- Logs and publishes a worker's new tokens.
-- Arguments: worker, renew, a msgpack list with an item for each sequence, and then all the new events. An item
-- is: job, index, fence, the position of its first new token, their number, and its ending. That is nil while it
-- runs, why it failed, or the hashes of the prefixes that it leaves in the cache.
-- Returns, for each sequence, how many tokens its log holds, or GONE if the worker is done with it.

local GONE = -1
local HINT_S = 600
local worker, renew = ARGV[1], ARGV[2] == '1'

local function finish(id, index, ending)
  if type(ending) == 'string' then
    return abort_job(id, 'failed', aborted('generation', ending))
  end
  for _, hash in ipairs(ending) do
    redis.call('SET', KEY.HINT .. hash, worker, 'EX', HINT_S)
  end
  close_sequence(id, index)
  if redis.call('HINCRBY', KEY.JOB .. id, 'open', -1) == 0 then
    end_job(id, 'completed')
  end
end

local function advance(first_event, id, index, fence, position, count, ending)
  local job = KEY.JOB .. id
  local holder, logged, bytes, strikes =
    unpack(redis.call('HMGET', job, 'fence:' .. index, 'logged:' .. index, 'bytes', 'strikes:' .. index))
  if holder ~= fence or (renew and drop_if_abandoned(id)) then
    return GONE
  end
  logged = tonumber(logged)
  -- The log is ahead of `position` if this call is a repeat, and behind it if Redis lost its last writes.
  local follows_on = logged >= position
  if follows_on and logged < position + count then
    for number = first_event + logged - position, first_event + count - 1 do
      log_event(id, ARGV[number])
      bytes = bytes + #ARGV[number]
    end
    logged = position + count
    redis.call('HSET', job, 'logged:' .. index, logged, 'bytes', bytes)
    if strikes then -- a token clears a suspect
      redis.call('HDEL', job, 'strikes:' .. index)
    end
  end
  if follows_on and ending then
    finish(id, index, ending)
    return GONE
  end
  if renew then
    assign(id, index, worker)
  end
  return logged
end

local results, first_event = {}, 4
for number, sequence in ipairs(cmsgpack.unpack(ARGV[3])) do
  results[number] = advance(first_event, unpack(sequence, 1, 6))
  first_event = first_event + sequence[5]
end
return results
