-- Makes a file of the chunks in a draft. Returns 0, and drops the draft, if the files would take too many bytes.
-- Arguments: id, the draft's id, the file's record, its size, when it expires, the limit (0 for none).

local id, draft, record, size, expires_s, limit = unpack(ARGV)

if redis.call('EXISTS', KEY.FILE .. id) == 1 then -- sent again, or written by two APIs at once
  redis.call('UNLINK', KEY.DRAFT .. draft)
  return 1
end
forget_expired()
if limit ~= '0' and (redis.call('HGET', KEY.POOL, 'bytes') or 0) + size > tonumber(limit) then
  redis.call('UNLINK', KEY.DRAFT .. draft)
  return 0
end

redis.call('RENAME', KEY.DRAFT .. draft, KEY.FILE_CHUNKS .. id)
redis.call('EXPIREAT', KEY.FILE_CHUNKS .. id, expires_s)
redis.call('SET', KEY.FILE .. id, record, 'EXAT', expires_s)
redis.call('ZADD', KEY.FILES, NOW_MS, id)
redis.call('ZADD', KEY.EXPIRIES, 1000 * expires_s, id)
charge(id, size + #record)
return 1
