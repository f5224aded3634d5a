-- The one script without the flag allow-oom: a full server refuses it before it starts.

local function new_state(plan, size)
  local name, queue, priority, run_at, delay, expires_at, expires_in, scheduled_for, slot,
    slot_until_claim = unpack(plan, 1, 10)
  local due = (run_at or now) + delay
  return {
    status = 'pending', name = name, queue = queue, priority = priority, due = due,
    scheduled_for = scheduled_for or due, deadline = expires_at or now + (expires_in or NEVER),
    created = now, finished = 0, attempts = 0, token = 0, settled_token = 0, worker_retry = '',
    slot = slot or '', slot_until_claim = slot_until_claim, gate = '', overdue = false,
    died = false, cancel_requested = false, size = size, error = 0, result = 0, progress = 0,
  }
end

local slots_taken = {}

local function slot_holder(slot)
  if slot == '' then return nil end
  local holder = slots_taken[slot] or call('HGET', P .. 'slots', slot)
  -- A holder whose state was evicted would otherwise block its key for good.
  return holder and (slots_taken[slot] or call('HEXISTS', STATES, holder) == 1) and holder
end

-- Stores jobs. `admit(id, slot)` is asked about those with a slot, or with `always_ask` about all.
-- A group is a plan, a size and ids; the envelopes are the opaque values, in the same order.
local function store(groups, admit, always_ask)
  local envelopes, n = gather(additions, 'HSET', DATA)
  local queues, position = gather(additions, 'SADD', P .. 'queues'), 0
  local known = {}
  for _, group in ipairs(groups) do
    local state, ids = new_state(group[1], group[2]), {}
    local ask = always_ask or state.slot ~= ''
    for _, id in ipairs(group[3]) do
      position = position + 1
      if not ask or admit(id, state.slot) then
        ids[#ids + 1] = id
        envelopes[n + 1], envelopes[n + 2], n = id, ARGV[2 + position], n + 2
        if state.slot ~= '' then
          slots_taken[state.slot] = id
          hset(P .. 'slots', {state.slot}, id)
        end
      end
    end
    if #ids > 0 then enter_pending({state = state, ids = ids}) end
    if not known[state.queue] then queues[#queues + 1], known[state.queue] = state.queue, true end
  end
  commit()
end

-- Returns pairs: a job that was not stored, and the job that holds its slot.
function operations.push(groups, repeated)
  local duplicates = {}
  store(groups, function(id, slot)
    if repeated and call('HEXISTS', STATES, id) == 1 then return false end
    local holder = slot_holder(slot)
    if holder then duplicates[#duplicates + 1] = {id, holder} end
    return not holder
  end, repeated)
  return duplicates
end

-- Returns pairs: a job that was refused, and the holder of its slot or '' if it is in progress.
function operations.requeue(groups)
  local refused = {}
  store(groups, function(id, slot)
    local old, holder = load({id})[1], slot_holder(slot)
    if old and old.state.status == 'in_progress' then
      refused[#refused + 1] = {id, ''}
    elseif holder and holder ~= id then
      refused[#refused + 1] = {id, holder}
    else
      if old then delete(old) end
      return true
    end
  end, true)
  return refused
end
