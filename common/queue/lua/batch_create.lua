-- Creates a batch job. Returns 'added', or if a copy of its lines would not fit, 'no space' or 'tenant bytes'.
-- Arguments: batch_id, tenant, spec, ttl_s (counted from its end), input_bytes, max_total_bytes,
--   max_tenant_bytes (or nil).

local NUM_SAMPLED = 100

local index = index_key(KEY.BATCHES, args.tenant)

-- Drops expired batch jobs from a sample of the index, which keeps their share of it to about one in NUM_SAMPLED.
-- They do not expire in the index's order, since each one's time to live starts at its end.
local function trim_index()
  for _, id in ipairs(redis.call('ZRANDMEMBER', index, NUM_SAMPLED)) do
    if redis.call('EXISTS', KEY.BATCH .. id) == 0 then
      redis.call('ZREM', index, id)
    end
  end
end

local batch = KEY.BATCH .. args.batch_id
if redis.call('EXISTS', batch) == 1 then -- sent again
  return 'added'
end
forget_expired()
trim_index()
if args.max_tenant_bytes and tenant_bytes(args.tenant) + args.input_bytes > args.max_tenant_bytes then
  return 'tenant bytes'
end
if used_bytes() + args.input_bytes > args.max_total_bytes then
  return 'no space'
end

set_owner(args.batch_id, args.tenant)
charge(args.batch_id, args.input_bytes)
redis.call('HSET', batch, 'spec', args.spec, 'status', 'validating', 'ttl', args.ttl_s, 'kept_at', NOW_S)
redis.call('ZADD', index, NOW_MS, args.batch_id)
redis.call('SADD', KEY.OPEN_BATCHES, args.batch_id)
return 'added'
