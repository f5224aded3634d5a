-- A state is all that scripts know of a job; `State` in stored.py describes its fields. It holds
-- no id, so jobs that were pushed together have equal states. Such a run of jobs is unpacked,
-- changed and packed once, which is where most of the speed comes from.

local STATES, DATA = P .. 'states', P .. 'data'

local function pack_state(s)
  return cmsgpack.pack({
    s.status, s.name, s.queue, s.priority, s.due, s.scheduled_for, s.deadline, s.created,
    s.finished, s.attempts, s.token, s.settled_token, s.worker_retry, s.slot, s.slot_until_claim,
    s.gate, s.overdue, s.died, s.cancel_requested, s.size, s.error, s.result, s.progress,
  })
end

local function unpack_state(packed)
  local f = cmsgpack.unpack(packed)
  return {
    status = f[1], name = f[2], queue = f[3], priority = f[4], due = f[5], scheduled_for = f[6],
    deadline = f[7], created = f[8], finished = f[9], attempts = f[10], token = f[11],
    settled_token = f[12], worker_retry = f[13], slot = f[14], slot_until_claim = f[15],
    gate = f[16], overdue = f[17], died = f[18], cancel_requested = f[19], size = f[20],
    error = f[21], result = f[22], progress = f[23],
  }
end

-- Returns the runs of neighbours with equal states, in order, and the ids that have no state.
local function load(ids)
  local found = hmget(STATES, ids)
  local runs, missing, previous, members, n = {}, {}, nil, nil, 0
  for i = 1, #ids do
    local packed = found[i]
    if not packed then
      missing[#missing + 1] = ids[i]
    elseif packed == previous then
      n = n + 1
      members[n] = ids[i]
    else
      previous, members, n = packed, {ids[i]}, 1
      runs[#runs + 1] = {state = unpack_state(packed), ids = members, packed = packed}
    end
  end
  return runs, missing
end

local function save(run)
  run.packed = pack_state(run.state)
  hset(STATES, run.ids, run.packed)
end

local function is_held_under(state, token)
  return state.status == 'in_progress' and state.token == token
end

local function weight(state)
  return state.size + state.error + state.result + state.progress
end

-- A member of any index ends with its job's id.
local function ids_of(members)
  local ids, sub = {}, string.sub
  for i = 1, #members do ids[i] = sub(members[i], -32) end
  return ids
end

-- Runs as a reply: each state, followed by its ids in one string.
local function show(runs)
  local shown = {}
  for i, run in ipairs(runs) do
    shown[2 * i - 1], shown[2 * i] = run.packed, table.concat(run.ids, ' ')
  end
  return shown
end

