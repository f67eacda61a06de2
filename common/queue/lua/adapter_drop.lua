-- Takes a live adapter off the list, if its name still stands for this key.
-- Arguments: name, key.

local KEPT_S = 30 * 86400 -- for the jobs that are already queued

local keys = cjson.decode(redis.call('HGET', KEY.POOL, 'live_adapters') or '{}')
if keys[args.name] == args.key then
  keys[args.name] = nil
  redis.call('EXPIRE', KEY.ADAPTER .. args.key, KEPT_S)
  redis.call('HSET', KEY.POOL, 'live_adapters', cjson.encode(keys))
end
