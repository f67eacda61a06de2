-- Notes which job runs a line, unless the line has been answered. Says whether it did.
-- Arguments: id, the line's number, the job.

local id, number, job = unpack(ARGV)
if redis.call('HEXISTS', KEY.BATCH_WINDOW .. id, number) == 0 then
  return 0
end
redis.call('HSET', KEY.BATCH_JOBS .. id, number, job)
return 1
