-- Deletes a file.
-- Arguments: file_id.

redis.call('UNLINK', KEY.FILE .. args.file_id, KEY.FILE_CHUNKS .. args.file_id)
charge(args.file_id, 0)
