-- Takes lines out of a batch job's window, each with its answer. A line is answered once.
-- Arguments: batch_id, lines (each with its number, outcome, not_run and webhook_url), answers (one for each line).

local WEBHOOK_KEPT_S = 24 * 3600 -- as long as arq keeps a task

local batch_id = args.batch_id

-- Notes a line's webhook as owed, with a copy of the answer, since the batch job may end before it is delivered.
local function owe_webhook(line, answer)
  local line_id = batch_id .. '_' .. line.number
  local webhook = KEY.LINE_WEBHOOK .. line_id
  redis.call('HSET', webhook, 'url', line.webhook_url, 'outcome', line.outcome, 'ended', NOW_S, 'answer', answer)
  redis.call('EXPIRE', webhook, WEBHOOK_KEPT_S)
  set_owner(line_id, redis.call('HGET', KEY.OWNERS, batch_id) or DEFAULT_TENANT)
  charge(line_id, #line.webhook_url + #answer)
  redis.call('ZADD', KEY.EXPIRIES, NOW_MS + 1000 * WEBHOOK_KEPT_S, line_id)
  redis.call('SADD', KEY.LINE_WEBHOOKS, line_id)
end

for position, line in ipairs(args.lines) do
  local was_in_window = redis.call('HDEL', KEY.BATCH_WINDOW .. batch_id, line.number) == 1
  if was_in_window then
    local answer = args.answers[position]
    redis.call('HDEL', KEY.BATCH_JOBS .. batch_id, line.number)
    redis.call('HSET', KEY.BATCH_ANSWERS .. batch_id, line.outcome .. ':' .. line.number, answer)
    charge(batch_id, charged_bytes(batch_id) + #answer)
    redis.call('HINCRBY', KEY.BATCH .. batch_id, line.outcome, 1)
    if line.not_run then
      redis.call('HINCRBY', KEY.BATCH .. batch_id, 'not_run', 1)
    end
    if line.webhook_url then
      owe_webhook(line, answer)
    end
  end
end
