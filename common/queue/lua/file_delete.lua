-- Argument: the file's id.

local id = ARGV[1]
redis.call('UNLINK', KEY.FILE .. id, KEY.FILE_CHUNKS .. id)
redis.call('ZREM', KEY.FILES, id)
charge(id, 0)
