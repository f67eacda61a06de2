-- Returns the status of each live worker.

local statuses = {}
for _, worker in ipairs(live_workers()) do
  statuses[#statuses + 1] = redis.call('GET', KEY.WORKER .. worker) or nil
end
return statuses
