-- Deletes jobs that have ended. Arguments: their ids.

for _, id in ipairs(ARGV) do
  if redis.call('HEXISTS', KEY.JOB .. id, 'ended') == 1 then
    redis.call('UNLINK', KEY.JOB .. id, KEY.LOG .. id)
    redis.call('SREM', KEY.WEBHOOKS, id)
    charge(id, 0)
  end
end
