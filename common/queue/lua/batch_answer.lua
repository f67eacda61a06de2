-- Takes lines out of the window, each with its answer. A line is answered once.
-- Arguments: id, then each line's number, its outcome (completed or failed) and its answer.

local id = next_argument()
while has_arguments() do
  local number, outcome, answer = next_argument(), next_argument(), next_argument()
  if redis.call('HDEL', KEY.BATCH_WINDOW .. id, number) == 1 then
    redis.call('HDEL', KEY.BATCH_JOBS .. id, number)
    redis.call('HSET', KEY.BATCH_ANSWERS .. id, outcome .. ':' .. number, answer)
    charge(id, (redis.call('HGET', KEY.CHARGES, id) or 0) + #answer)
    redis.call('HINCRBY', KEY.BATCH .. id, outcome, 1)
  end
end
