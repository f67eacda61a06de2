-- Reads the jobs of a chain from its end, until it has a page of them, or the next is not in this pool.
-- Arguments: job_id, keep_s (or nil), page_bytes.
-- Returns a row for each: its id, previous, output, the number of its input's pieces, and the first of those.

local links = {}
local num_bytes = 0
local job_id = args.job_id
while job_id and num_bytes < args.page_bytes and #links < MAX_LINKS do
  local input = KEY.INPUT .. job_id
  local first_piece = redis.call('LRANGE', input, 0, 0)[1]
  if not first_piece then
    break
  end
  local previous_id, output = unpack(redis.call('HMGET', KEY.JOB .. job_id, 'previous', 'output'))
  table.insert(links, { job_id, previous_id, output, redis.call('LLEN', input), first_piece })
  num_bytes = num_bytes + #first_piece + #(output or '')
  if args.keep_s then
    keep_job(job_id, args.keep_s)
  end
  job_id = previous_id
end
return links
