-- The stored format, the user's privileges, and marks.

-- One example of each command that a script can't do without. The first argument is a key.
local COMMANDS = {
  {'HGET', 'f'}, {'HMGET', 'f'}, {'HEXISTS', 'f'}, {'HGETALL'}, {'HSET', 'f', 'v'}, {'HDEL', 'f'},
  {'HINCRBY', 'f', '1'}, {'SADD', 'm'}, {'SREM', 'm'}, {'SISMEMBER', 'm'}, {'SMEMBERS'},
  {'ZADD', '0', 'm'}, {'ZREM', 'm'}, {'ZCARD'}, {'ZCOUNT', '0', '0'}, {'ZRANGE', '0', '0'},
  {'ZREMRANGEBYRANK', '0', '0'},
}

-- Asked first, because a script that is denied a command halfway keeps its earlier writes.
function operations.denied_commands()
  local denied = {}
  for _, example in ipairs(COMMANDS) do
    if not redis.acl_check_cmd(example[1], DATA, unpack(example, 2)) then
      denied[#denied + 1] = example[1]
    end
  end
  return denied
end

-- Returns the version that was stored before, or 0.
function operations.adopt_format(version)
  local stored = call('HGET', P .. 'meta', 'format')
  if not stored then call('HSET', P .. 'meta', 'format', version) end
  return stored or 0
end

function operations.read_marks()
  return {exact(now), call('HGETALL', P .. 'marks')}
end

-- The opaque values are the new mark, and the old one unless it is to be absent.
function operations.swap_mark(name)
  local new, old = opaque(1), opaque(2) or false
  local current = call('HGET', P .. 'marks', name)
  if current == old then call('HSET', P .. 'marks', name, new) end
  return (current == old or current == new) and 1 or 0
end
