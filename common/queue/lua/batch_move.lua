-- Moves a batch to a new status, if it has one of those given, and sets some fields with it.
-- Arguments: id, the new status, whether that is final, a draft of its lines (or ''), the old statuses, the fields.

local id, status, final, draft = next_argument(), next_argument(), next_argument() == '1', next_argument()
local batch, allowed = KEY.BATCH .. id, false
local old_status, ttl = unpack(redis.call('HMGET', batch, 'status', 'ttl'))
for _, candidate in ipairs(next_list()) do
  allowed = allowed or candidate == old_status
end
if not allowed then
  return redis.call('UNLINK', KEY.DRAFT .. draft)
end

if draft ~= '' then
  redis.call('RENAME', KEY.DRAFT .. draft, KEY.BATCH_LINES .. id)
  redis.call('PERSIST', KEY.BATCH_LINES .. id)
end
redis.call('HSET', batch, 'status', status, 'time:' .. status, clock[1], unpack(next_list()))
if final then
  redis.call('UNLINK', KEY.BATCH_LINES .. id, KEY.BATCH_WINDOW .. id, KEY.BATCH_JOBS .. id, KEY.BATCH_ANSWERS .. id)
  redis.call('SREM', KEY.OPEN_BATCHES, id)
  redis.call('EXPIRE', batch, ttl)
  charge(id, 0)
end
