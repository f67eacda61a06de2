-- Gives the pool to an identity unless it has an owner. Returns whether it now belongs to that identity.
-- Arguments: identity, only_if_used (leave alone a pool that has never been used),
--   num_partitions (to which the pool grows, if it has fewer).

local function is_used()
  for _, lane in ipairs(LANES) do
    if redis.call('EXISTS', KEY.QUEUE .. lane) == 1 then
      return true
    end
  end
  return redis.call('EXISTS', KEY.POOL) == 1
end

if args.only_if_used and not is_used() then
  return false
end
redis.call('HSETNX', KEY.POOL, 'identity', args.identity)
if redis.call('HGET', KEY.POOL, 'identity') ~= args.identity then
  return false
end
if args.num_partitions > tonumber(redis.call('HGET', KEY.POOL, 'partitions') or 1) then
  redis.call('HSET', KEY.POOL, 'partitions', args.num_partitions)
end
return true
