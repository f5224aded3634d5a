-- Looking at jobs. The client reads envelopes, errors and results for itself.

local FINISHED = {'completed', 'failed', 'expired', 'cancelled'}

function operations.catch_up(queues)
  return catch_up(queues)
end

function operations.states(ids)
  return show((load(ids)))
end

-- Returns how many members it read, and their runs.
function operations.page(index, offset, count, backwards)
  local range = {'ZRANGE', P .. index, offset, offset + count - 1, backwards and 'REV' or nil}
  local members = call(unpack(range))
  return {#members, show((load(ids_of(members))))}
end

-- For each queue: pending, in progress, the four finished statuses, ready.
function operations.counts(queues)
  if not catch_up(queues) then return false end
  local rows = {}
  for i, queue in ipairs(queues) do
    local function size(index) return call('ZCARD', P .. index .. ':' .. queue) end
    local ready = size('ready')
    local row = {
      ready + size('scheduled') + size('aside'), tonumber(call('HGET', P .. 'running', queue)) or 0,
    }
    for _, status in ipairs(FINISHED) do row[#row + 1] = size(status) end
    row[#row + 1] = call('SISMEMBER', P .. 'paused', queue) == 0 and ready or 0
    rows[i] = row
  end
  return rows
end

-- The longest wait among the first jobs of the priorities past `after`, and where to go on from.
function operations.longest_wait(queue, after)
  local ready, earliest = P .. 'ready:' .. queue, now
  for _ = 1, STEP do
    local first = call('ZRANGE', ready, after, '+inf', 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')
    if #first == 0 then return {exact(now - earliest), false} end
    earliest, after = math.min(earliest, (struct.unpack('>d', first[1]))), '(' .. first[2]
  end
  return {exact(now - earliest), after}
end

-- For each finished status, how many jobs finished between each two neighbouring `edges`.
function operations.throughput(queue, edges)
  local rows = {}
  for i, status in ipairs(FINISHED) do
    local key, row = P .. status .. ':' .. queue, {}
    for step = 1, call('ZCARD', key) > 0 and #edges - 1 or 0 do
      row[step] = call('ZCOUNT', key, exact(edges[step]), '(' .. exact(edges[step + 1]))
    end
    rows[i] = row
  end
  return rows
end
