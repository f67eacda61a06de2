-- Measures each lane's queue.
-- Returns, by lane: depth (its sequences), unclaimed (those that no worker has read) and age_ms (of the oldest such).

local lanes = {}
for _, lane in ipairs(LANES) do
  local num_unclaimed, age_ms = measure_unclaimed(lane)
  lanes[lane] = named({ depth = lane_depth(lane), unclaimed = num_unclaimed, age_ms = age_ms })
end
return named(lanes)
