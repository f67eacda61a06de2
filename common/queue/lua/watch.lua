-- Keeps direct requests alive. Arguments: their ids.

for _, id in ipairs(ARGV) do
  if redis.call('HEXISTS', KEY.JOB .. id, 'watched_until') == 1 then
    redis.call('HSET', KEY.JOB .. id, 'watched_until', NOW_MS + WATCH_MS)
  end
end
