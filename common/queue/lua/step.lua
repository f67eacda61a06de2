-- Logs and publishes a worker's new tokens.
-- Arguments: worker, renew, then for each sequence: job, index, fence, ending, the position of its first new
-- token, the new events, and the hashes of the prefixes that it leaves in the cache.
-- Returns, for each sequence, how many tokens its log holds, or GONE if the worker is done with it.

local GONE = -1
local HINT_S = 600
local worker, renew = next_argument(), next_argument() == '1'

local function finish(id, index, ending, hashes)
  if ending ~= 'finished' then
    return abort_job(id, 'failed', ending)
  end
  for _, hash in ipairs(hashes) do
    redis.call('SET', KEY.HINT .. hash, worker, 'EX', HINT_S)
  end
  close_sequence(id, index)
  if redis.call('HINCRBY', KEY.JOB .. id, 'open', -1) == 0 then
    end_job(id, 'completed')
  end
end

local function advance(id, index, fence, ending, position, events, hashes)
  local job = KEY.JOB .. id
  local holder, logged, bytes, strikes =
    unpack(redis.call('HMGET', job, 'fence:' .. index, 'logged:' .. index, 'bytes', 'strikes:' .. index))
  if holder ~= fence or (renew and drop_if_abandoned(id)) then
    return GONE
  end
  logged = tonumber(logged)
  -- The log is ahead of `position` if this call is a repeat, and behind it if Redis lost its last writes.
  local follows_on = logged >= position
  if follows_on and logged < position + #events then
    for number = logged - position + 1, #events do
      log_event(id, events[number])
      logged, bytes = logged + 1, bytes + #events[number]
    end
    redis.call('HSET', job, 'logged:' .. index, logged, 'bytes', bytes)
    if strikes then -- a token clears a suspect
      redis.call('HDEL', job, 'strikes:' .. index)
    end
  end
  if follows_on and ending ~= '' then
    finish(id, index, ending, hashes)
    return GONE
  end
  if renew then
    assign(id, index, worker)
  end
  return logged
end

local results = {}
while has_arguments() do
  local id, index, fence, ending = next_argument(), next_argument(), next_argument(), next_argument()
  table.insert(results, advance(id, index, fence, ending, tonumber(next_argument()), next_list(), next_list()))
end
return results
