-- Returns some of the jobs that workers hold, and the newest: each one's id, fields, number of events and last events.
-- Arguments: how many held entries to look at in each lane, how many events to give, the fields.

local count, num_events, fields = next_argument(), next_argument(), next_list()
local ids, seen, jobs = redis.call('LRANGE', KEY.RECENT, 0, -1), {}, {}
for _, lane in ipairs(LANES) do
  for _, held in ipairs(redis.pcall('XPENDING', KEY.QUEUE .. lane, GROUP, '-', '+', count)) do
    local entry = redis.call('XRANGE', KEY.QUEUE .. lane, held[1], held[1])[1]
    ids[#ids + 1] = entry and entry[2][2]
  end
end
for _, id in ipairs(ids) do
  if not seen[id] and redis.call('EXISTS', KEY.JOB .. id) == 1 then
    seen[id] = true
    local values, log = redis.call('HMGET', KEY.JOB .. id, unpack(fields)), KEY.LOG .. id
    jobs[#jobs + 1] = { id, values, redis.call('LLEN', log), redis.call('LRANGE', log, -num_events, -1) }
  end
end
return jobs
