-- Writes are gathered by command and key, and `commit` sends each kind in bulk: removals, then
-- additions, then counters. A script that errors keeps its writes, so it helps that they come last.

-- `unpack` fails near 8000 values.
local MOST_VALUES = 4000

local removals, additions, counters, to_wake = {}, {}, {}, {}

local function gather(phase, command, key)
  local values = phase[key]
  if not values then
    values = {command = command}
    phase[key] = values
  end
  return values, #values
end

local function remove(command, key, members)
  local values, n = gather(removals, command, key)
  for i = 1, #members do values[n + i] = members[i] end
end

local function hset(key, fields, value)
  local values, n = gather(additions, 'HSET', key)
  for i = 1, #fields do
    values[n + 1], values[n + 2], n = fields[i], value, n + 2
  end
end

local scores = {}

local function zadd(key, score, members)
  local values, n = gather(additions, 'ZADD', key)
  local text = scores[score] or exact(score)
  scores[score] = text
  for i = 1, #members do
    values[n + 1], values[n + 2], n = text, members[i], n + 2
  end
end

local function hincrby(key, field, amount)
  local fields = counters[key] or {}
  counters[key], fields[field] = fields, (fields[field] or 0) + amount
end

local function send(phase)
  for key, values in pairs(phase) do
    for first = 1, #values, MOST_VALUES do
      call(values.command, key, unpack(values, first, math.min(first + MOST_VALUES - 1, #values)))
    end
  end
end

local function commit()
  send(removals)
  send(additions)
  for key, fields in pairs(counters) do
    for field, amount in pairs(fields) do call('HINCRBY', key, field, amount) end
  end
  for queue, wanted in pairs(to_wake) do
    -- pcall: workers also poll, so a user who may not publish can still push.
    if wanted then redis.pcall('SPUBLISH', P .. 'wake:' .. queue, '') end
  end
  removals, additions, counters, to_wake = {}, {}, {}, {}
end

local function hmget(key, fields)
  if #fields <= MOST_VALUES then
    return #fields > 0 and call('HMGET', key, unpack(fields)) or {}
  end
  local found = {}
  for first = 1, #fields, MOST_VALUES do
    local part = call('HMGET', key, unpack(fields, first, math.min(first + MOST_VALUES - 1, #fields)))
    for i = 1, #part do found[first + i - 1] = part[i] end
  end
  return found
end

local function first_score(key)
  return tonumber(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or NEVER
end

local function up_to(key, score, limit)
  return call('ZRANGE', key, '-inf', exact(score), 'BYSCORE', 'LIMIT', '0', limit)
end

local function drop_first(key, count)
  if count > 0 then call('ZREMRANGEBYRANK', key, '0', count - 1) end
end

