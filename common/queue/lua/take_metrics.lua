-- Hands the workers' counts to one API, so that each is counted once. Also says whether that API is the one that
-- reports the pool's gauges. Arguments: the API's id, the seconds for which it stays so.

local api, term_s = unpack(ARGV)
local sums = redis.call('HGETALL', KEY.METRICS)
redis.call('DEL', KEY.METRICS)

local reports = (redis.call('GET', KEY.REPORTER) or api) == api
if reports then
  redis.call('SET', KEY.REPORTER, api, 'EX', term_s)
end
return { sums, reports and 1 or 0 }
