-- Logs and publishes a worker's new tokens.
-- Arguments: worker, renew, settled, then for each sequence: job, index, fence, ending, the position of its
-- first new token, their number, and their events.
-- Returns, for each sequence, how many tokens its log holds, or GONE if the worker is done with it.

local GONE = -1
local worker, renew, settled = next_argument(), next_argument() == '1', next_argument() == '1'

local function finish(id, index, ending)
  if ending ~= 'finished' then
    return abort_job(id, 'failed', ending)
  end
  close_sequence(id, index)
  if redis.call('HINCRBY', KEY.JOB .. id, 'open', -1) == 0 then
    end_job(id, 'completed')
  end
end

local function advance(id, index, fence, ending, position, events)
  local job = KEY.JOB .. id
  local holder, logged = unpack(redis.call('HMGET', job, 'fence:' .. index, 'logged:' .. index))
  if holder ~= fence or (renew and settled and drop_if_abandoned(id)) then
    return GONE
  end
  logged = tonumber(logged)
  -- The log is ahead of `position` if this call is a repeat, and behind it if Redis lost its last writes.
  if logged >= position then
    for number = logged - position + 1, #events do
      log_event(id, events[number])
      logged = redis.call('HINCRBY', job, 'logged:' .. index, 1)
    end
    if ending ~= '' then
      finish(id, index, ending)
      return GONE
    end
  end
  if renew then
    assign(id, index, worker)
  end
  return logged
end

local results = {}
while has_arguments() do
  local id, index, fence, ending = next_argument(), next_argument(), next_argument(), next_argument()
  local position, events = tonumber(next_argument()), {}
  for number = 1, tonumber(next_argument()) do
    events[number] = next_argument()
  end
  table.insert(results, advance(id, index, fence, ending, position, events))
end
return results
