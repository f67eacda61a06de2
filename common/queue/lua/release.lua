-- Hands sequences back to the queue, ahead of those that have not begun.
-- Arguments: each sequence's job, index and fence.

while has_arguments() do
  local id, index, fence = next_argument(), next_argument(), next_argument()
  if redis.call('HGET', KEY.JOB .. id, 'fence:' .. index) == fence then
    redis.call('HDEL', KEY.JOB .. id, 'fence:' .. index)
    assign(id, index, NOBODY)
  end
end
wake_workers()
