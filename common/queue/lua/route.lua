-- Chooses a job's partition: that of its conversation's last turn, whose hint is there, or else the one proposed.
-- Arguments: prefix_hashes (longest first), partition (a number).

local ROUTE_S = 600

local partition = args.partition
-- The longest is left out, so that equal prompts spread over the partitions.
for number = 2, #args.prefix_hashes do
  local earlier = redis.call('GETDEL', KEY.ROUTE .. args.prefix_hashes[number])
  if earlier then
    partition = tonumber(earlier)
    break
  end
end
redis.call('SET', KEY.ROUTE .. args.prefix_hashes[1], partition, 'EX', ROUTE_S)
return partition
