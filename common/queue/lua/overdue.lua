-- Says whether a partition has work that its own workers have left waiting.

local OVERDUE_MS = 100

for _, lane in ipairs(LANES) do
  local is_released = redis.pcall('XPENDING', KEY.QUEUE .. lane, GROUP, '-', '+', 1, NOBODY)[1]
  local _, age_ms = measure_unclaimed(lane)
  if is_released or age_ms > OVERDUE_MS then
    return true
  end
end
return false
