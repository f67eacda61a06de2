-- Stores an ended job's output beside its log, and counts its bytes.
-- Arguments: job_id, output.

local job = KEY.JOB .. args.job_id
if redis.call('HEXISTS', job, 'ended') == 1 and redis.call('HSETNX', job, 'output', args.output) == 1 then
  charge(args.job_id, redis.call('HINCRBY', job, 'bytes', #args.output))
end
