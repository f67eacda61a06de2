-- Keeps direct requests alive.
-- Arguments: job_ids.

local MAX_ENTRIES = 256

record_heartbeat()
for _, job_id in ipairs(args.job_ids) do
  if redis.call('HEXISTS', KEY.JOB .. job_id, 'watched_until') == 1 then
    redis.call('HSET', KEY.JOB .. job_id, 'watched_until', NOW_MS + WATCH_MS)
  end
end

-- Workers cancel abandoned requests. While there are no workers, those would fill the queue.
if num_live_workers() == 0 then
  for _, stream in ipairs(STREAMS) do
    for _, entry in ipairs(redis.call('XRANGE', stream .. 'interactive', '-', '+', 'COUNT', MAX_ENTRIES)) do
      local job_id = sequence_of(entry)
      cancel_if_abandoned(job_id)
    end
  end
end
