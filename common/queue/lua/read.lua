-- Reads a job's state as of one moment. Unlike a transaction, a script can run while Redis is out of memory.
-- Arguments: job_id, fields.
-- Returns: values (of those fields), log_length, and for an unfinished job in a pool with no worker,
--   model_id (or nothing, if it is not known) and fails_at_ms.

local job = KEY.JOB .. args.job_id
local state = {
  values = redis.call('HMGET', job, unpack(args.fields)),
  log_length = redis.call('LLEN', KEY.LOG .. args.job_id),
}
local status, ended = unpack(redis.call('HMGET', job, 'status', 'ended'))
if status and not ended and num_live_workers() == 0 then
  state.model_id = redis.call('HGET', KEY.POOL, 'model_id')
  state.fails_at_ms = unserved_deadline(args.job_id)
end
return named(state)
