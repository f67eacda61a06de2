-- Adds a job and an entry for each of its sequences. Returns 0 if its lane is full.
-- Arguments: id, lane, dialect, ttl, watched, limit, then each sequence's prompt length and request.

local id, lane, dialect, ttl, watched, limit = unpack(ARGV, 1, 6)
local job, queue, size = KEY.JOB .. id, KEY.QUEUE .. lane, (#ARGV - 6) / 2

if redis.call('EXISTS', job) == 1 then
  return 1 -- sent again, because our answer was lost
end

if lane == 'interactive' then
  limit = limit * math.max(1, #live_workers())
end
local length = redis.call('XLEN', queue)
if length > 0 and length + size > tonumber(limit) then
  return 0
end

redis.call('HSET', job, 'status', 'queued', 'lane', lane, 'dialect', dialect, 'ttl', ttl, 'created', NOW_MS,
  'size', size, 'open', size, 'attempts', 0)
if watched == '1' then
  redis.call('HSET', job, 'watched_until', NOW_MS + WATCH_MS)
end
for index = 0, size - 1 do
  local entry = redis.call('XADD', queue, '*', 'job', id, 'sequence', index)
  redis.call('HSET', job, 'entry:' .. index, entry, 'logged:' .. index, 0,
    'prompt_length:' .. index, ARGV[7 + 2 * index], 'request:' .. index, ARGV[8 + 2 * index])
end
wake_workers()
return 1
