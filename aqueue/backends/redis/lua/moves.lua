-- How a run of jobs leaves one place and enters the next, with every index kept in step.

local LEASES = P .. 'leases'

-- Redis stores a small sorted set as a list that each write has to parse, at several times the
-- cost. One long member, which never comes due, makes it use a skip list.
local BALLAST = {'this member is no job; its length keeps the set of leases in a skip list'}

local function ranks(run, head)
  local members, ids = {}, run.ids
  head = head .. struct.pack('>d', math.max(run.state.due, 0))
  for i = 1, #ids do members[i] = head .. ids[i] end
  return members
end

local function scheduled_ranks(run)
  return ranks(run, struct.pack('>d', 0 - run.state.priority))
end

local function free_slot(state)
  if state.slot ~= '' then remove('HDEL', P .. 'slots', {state.slot}) end
  state.slot = ''
end

-- Sets or, given nil, deletes the error, result or progress. The state keeps a size, 0 for none.
local function attach(run, kind, value)
  if not value and run.state[kind] == 0 then return end
  local fields = {}
  for i, id in ipairs(run.ids) do fields[i] = id .. ':' .. kind end
  if value then hset(DATA, fields, value) else remove('HDEL', DATA, fields) end
  run.state[kind] = value and #value + 100 or 0
end

local function leave_deadlines(run)
  local state = run.state
  if state.deadline ~= NEVER then
    remove('ZREM', P .. (state.overdue and 'overdue' or 'deadlines'), run.ids)
  end
end

local function leave(run)
  local state, ids = run.state, run.ids
  if state.status == 'in_progress' then
    remove('ZREM', LEASES, ids)
    hincrby(P .. 'running', state.queue, -#ids)
  elseif state.status == 'pending' then
    if state.gate ~= '' then remove('ZREM', P .. 'held:' .. state.gate, ranks(run, '')) end
    if state.gate ~= '' or state.overdue then
      remove('ZREM', P .. 'aside:' .. state.queue, ids)
    else -- A job that comes due changes index with no change to its state.
      remove('ZREM', P .. 'ready:' .. state.queue, ranks(run, ''))
      remove('ZREM', P .. 'scheduled:' .. state.queue, scheduled_ranks(run))
    end
    leave_deadlines(run)
    state.gate, state.overdue = '', false
  else
    remove('ZREM', P .. state.status .. ':' .. state.queue, ids)
    hincrby(P .. 'meta', 'history_count', -#ids)
    hincrby(P .. 'meta', 'history_bytes', -#ids * weight(state))
  end
end

-- Workers claim until nothing is ready and then sleep until the next due time, so they need
-- waking only by the first ready job, or by one that is due before all the others.
local function enter_pending(run)
  local state, queue = run.state, run.state.queue
  state.status = 'pending'
  if state.gate ~= '' then
    zadd(P .. 'held:' .. state.gate, 0 - state.priority, ranks(run, ''))
    zadd(P .. 'aside:' .. queue, 0, run.ids)
  elseif state.due <= now then
    local key = P .. 'ready:' .. queue
    if not additions[key] and call('ZCARD', key) == 0 then to_wake[queue] = true end
    zadd(key, 0 - state.priority, ranks(run, ''))
  else
    local key = P .. 'scheduled:' .. queue
    to_wake[queue] = to_wake[queue] or state.due < first_score(key)
    zadd(key, state.due, scheduled_ranks(run))
  end
  if state.deadline ~= NEVER then zadd(P .. 'deadlines', state.deadline, run.ids) end
  save(run)
end

local function enter_lease(run, token, lease)
  run.state.status, run.state.token = 'in_progress', token
  if not additions[LEASES] then zadd(LEASES, NEVER, BALLAST) end
  zadd(LEASES, now + lease, run.ids)
  hincrby(P .. 'running', run.state.queue, #run.ids)
  save(run)
end

local function enter_history(run, status)
  local state, key = run.state, P .. status .. ':' .. run.state.queue
  state.status, state.finished = status, now
  free_slot(state)
  if not additions[key] then call('ZADD', P .. 'oldest', 'LT', exact(now), key) end
  zadd(key, now, run.ids)
  hincrby(P .. 'meta', 'history_count', #run.ids)
  hincrby(P .. 'meta', 'history_bytes', #run.ids * weight(state))
  save(run)
end

local function delete(run)
  leave(run)
  free_slot(run.state)
  attach(run, 'error', nil)
  attach(run, 'result', nil)
  attach(run, 'progress', nil)
  remove('HDEL', STATES, run.ids)
  remove('HDEL', DATA, run.ids)
end

-- Takes the first members out of an index, as runs. Any whose state was evicted just go.
local function pop(key, members)
  local runs = load(ids_of(members))
  drop_first(key, #members)
  return runs
end

