-- Makes a file of the chunks in a staged list.
-- Arguments: file_id, tenant, staged_id, record, file_bytes, expires_at (in seconds).

local file_id = args.file_id
local staged = KEY.STAGED .. args.staged_id

if redis.call('EXISTS', KEY.FILE .. file_id) == 1 then -- sent again, or written by two APIs at once
  redis.call('UNLINK', staged)
  return
end

redis.call('RENAME', staged, KEY.FILE_CHUNKS .. file_id)
redis.call('EXPIREAT', KEY.FILE_CHUNKS .. file_id, args.expires_at)
redis.call('SET', KEY.FILE .. file_id, args.record, 'EXAT', args.expires_at)
redis.call('ZADD', index_key(KEY.FILES, args.tenant), NOW_MS, file_id)
redis.call('ZADD', KEY.EXPIRIES, 1000 * args.expires_at, file_id)
set_owner(file_id, args.tenant)
charge(file_id, args.file_bytes + #args.record)
