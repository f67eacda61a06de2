-- Returns the status of each live worker.

local statuses = {}
for _, worker_id in ipairs(redis.call('ZRANGE', KEY.WORKERS, NOW_MS, '+inf', 'BYSCORE')) do
  local status = redis.call('GET', KEY.WORKER .. worker_id)
  if status then
    table.insert(statuses, status)
  end
end
return statuses
