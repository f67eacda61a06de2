-- Describes a pool's unfinished jobs. Returns false if it has none.
-- Returns: model_id (or nothing, if it is not known), num_sequences, num_workers,
--   fails_at_ms (if no worker is there: the earliest deadline among the oldest entries of each lane).

local num_workers = num_live_workers()
local num_sequences = 0
for _, lane in ipairs(LANES) do
  num_sequences = num_sequences + lane_depth(lane)
end
if num_sequences == 0 then
  return false
end

local function earliest_deadline()
  local deadline_ms = math.huge
  for _, lane in ipairs(LANES) do
    for _, stream in ipairs(STREAMS) do
      for _, entry in ipairs(redis.call('XRANGE', stream .. lane, '-', '+', 'COUNT', DEADLINES_PER_CALL)) do
        local job_id = sequence_of(entry)
        deadline_ms = math.min(deadline_ms, unserved_deadline(job_id))
      end
    end
  end
  return deadline_ms
end

return named({
  model_id = redis.call('HGET', KEY.POOL, 'model_id'),
  num_sequences = num_sequences,
  num_workers = num_workers,
  fails_at_ms = num_workers == 0 and earliest_deadline(),
})
