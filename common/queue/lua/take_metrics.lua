-- Hands the workers' counts to one API, so that each is counted once, and elects the API that reports the gauges.
-- Arguments: api_id, term_s (how long an elected API stays so, if it is there but is not scraped).
-- Returns: sums (names and amounts in turn), is_reporter.

-- An API listens on a channel of its own, so Redis knows at once when it is gone.
local reporter_id = redis.call('GET', KEY.REPORTER)
local is_reporter = not reporter_id or reporter_id == args.api_id or not has_subscriber(KEY.API .. reporter_id)
if is_reporter then
  redis.call('SET', KEY.REPORTER, args.api_id, 'EX', args.term_s)
end

local sums = redis.call('HGETALL', KEY.METRICS)
redis.call('DEL', KEY.METRICS)
return named({ sums = sums, is_reporter = is_reporter })
