-- Lists a live adapter, unless its name is taken. Returns the key that the name now stands for.
-- Arguments: name, key, record.

local keys = cjson.decode(redis.call('HGET', KEY.POOL, 'live_adapters') or '{}')
if not keys[args.name] then
  keys[args.name] = args.key
  redis.call('SET', KEY.ADAPTER .. args.key, args.record)
  redis.call('HSET', KEY.POOL, 'live_adapters', cjson.encode(keys))
end
return keys[args.name]
