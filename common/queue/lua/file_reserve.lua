-- Counts a file's bytes before they are staged. Returns 'added', 'no space' or 'tenant bytes'.
-- Arguments: file_id, tenant, file_bytes, max_total_bytes, max_tenant_bytes (or nil).

local RESERVED_MS = 600 * 1000 -- in case its writer dies

forget_expired()
local growth = args.file_bytes - charged_bytes(args.file_id) -- this call may be a repeat
if args.max_tenant_bytes and tenant_bytes(args.tenant) + growth > args.max_tenant_bytes then
  return 'tenant bytes'
end
if used_bytes() + growth > args.max_total_bytes then
  return 'no space'
end
set_owner(args.file_id, args.tenant)
charge(args.file_id, args.file_bytes)
redis.call('ZADD', KEY.EXPIRIES, NOW_MS + RESERVED_MS, args.file_id)
return 'added'
