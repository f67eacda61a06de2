-- Tops up a batch's window from its waiting lines. Returns the numbers of the window's lines, each with its job
-- or ''. Arguments: id, the window's size.

local id, size = unpack(ARGV)
local window = KEY.BATCH_WINDOW .. id

local room = size - redis.call('HLEN', window)
for _, line in ipairs(room > 0 and redis.call('LPOP', KEY.BATCH_LINES .. id, room) or {}) do
  local number, model = unpack(cmsgpack.unpack(line), 1, 2)
  redis.call('HSET', window, number, line)
  redis.call('HINCRBY', KEY.BATCH .. id, 'waiting:' .. model, -1)
end

local lines = {}
for _, number in ipairs(redis.call('HKEYS', window)) do
  table.insert(lines, { number, redis.call('HGET', KEY.BATCH_JOBS .. id, number) or '' })
end
return lines
