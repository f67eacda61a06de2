-- Says whether an API may work on a batch: one with the revisions that it began on, or any once those are gone.
-- Arguments: id, whether the API has those revisions.

local KEEPER_S = 10
local batch, is_keeper = KEY.BATCH .. ARGV[1], ARGV[2] == '1'
local kept_at = redis.call('HGET', batch, 'kept_at')
if kept_at and is_keeper then
  redis.call('HSET', batch, 'kept_at', clock[1])
end
return kept_at and (is_keeper or clock[1] - kept_at > KEEPER_S)
