-- Returns, for each lane: its sequences, those of them that nobody has claimed, and the oldest such one's age in ms.

local lanes = {}
for number, lane in ipairs(LANES) do
  local queue, pending, delivered = KEY.QUEUE .. lane, 0, '0-0'
  local group = redis.pcall('XINFO', 'GROUPS', queue)[1]
  if group then
    pending, delivered = group[6], group[8]
  end
  local length, oldest = redis.call('XLEN', queue), redis.call('XRANGE', queue, '(' .. delivered, '+', 'COUNT', 1)[1]
  lanes[number] = { length, length - pending, oldest and NOW_MS - string.match(oldest[1], '%d+') or 0 }
end
return lanes
