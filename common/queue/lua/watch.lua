-- Keeps direct requests alive. Arguments: their ids.

local MAX_ENTRIES = 256

pulse()
for _, id in ipairs(ARGV) do
  if redis.call('HEXISTS', KEY.JOB .. id, 'watched_until') == 1 then
    redis.call('HSET', KEY.JOB .. id, 'watched_until', NOW_MS + WATCH_MS)
  end
end

-- Workers drop abandoned requests. While there are none, those would fill the queue.
if #live_workers() == 0 then
  for _, entry in ipairs(redis.call('XRANGE', KEY.QUEUE .. 'interactive', '-', '+', 'COUNT', MAX_ENTRIES)) do
    drop_if_abandoned(entry[2][2])
  end
end
