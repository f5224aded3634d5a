-- Gates are read, revised by the client, and written back only if nobody else wrote meanwhile.
-- A gate is stored as its version, its holders (pairs of id and token), its state and review time.

local GATES = P .. 'gates'

local function load_gate(name)
  local packed = call('HGET', GATES, name)
  return packed and cmsgpack.unpack(packed) or {0, {}, '', 0}
end

local function live_holders(gate)
  local ids, tokens, live = {}, {}, {}
  for i, holder in ipairs(gate[2]) do ids[i], tokens[holder[1]] = holder[1], holder[2] end
  for _, run in ipairs((load(ids))) do
    for _, id in ipairs(run.ids) do
      if is_held_under(run.state, tokens[id]) then live[#live + 1] = {id, tokens[id]} end
    end
  end
  return live
end

local function is_holding(name)
  return call('ZCARD', P .. 'held:' .. name) > 0
end

function operations.read_gates(names)
  local shown = {}
  for i, name in ipairs(names) do
    local gate = load_gate(name)
    shown[i] = {gate[1], live_holders(gate), gate[3], exact(gate[4]), is_holding(name) and 1 or 0}
  end
  return {exact(now), shown}
end

local function is_stale(name, version, holders, will_hold)
  local gate = load_gate(name)
  if gate[1] ~= version then return true end
  -- A holder that left since the read saw nobody to make way for, and won't look again.
  return will_hold and not is_holding(name) and #live_holders(gate) ~= holders
end

local function free(name, count)
  local key = P .. 'held:' .. name
  local members = count > 0 and call('ZRANGE', key, '0', count - 1) or {}
  for _, run in ipairs(pop(key, members)) do
    leave(run)
    enter_pending(run)
  end
  return #members
end

local function hold(name, claims)
  for _, claim in ipairs(claims) do
    for _, run in ipairs((load(claim[2]))) do
      local state = run.state
      if is_held_under(state, claim[1]) then
        leave(run)
        state.attempts = state.attempts - 1
        if state.cancel_requested then
          enter_history(run, 'cancelled')
        else
          state.gate = name
          enter_pending(run)
        end
      end
    end
  end
end

local function store_gate(name, version, holders, state, review_at)
  remove('ZREM', P .. 'gates-due', {name})
  if review_at then
    hset(GATES, {name}, cmsgpack.pack({version, holders, state, review_at}))
    zadd(P .. 'gate-names', 0, {name})
    zadd(P .. 'reviews', review_at, {name})
  else
    remove('HDEL', GATES, {name})
    remove('ZREM', P .. 'gate-names', {name})
    remove('ZREM', P .. 'reviews', {name})
  end
end

-- Returns how many jobs were made ready, or -1 if what was `seen` is out of date.
-- The opaque values are the gates' new states.
function operations.write_gates(seen, changes, version, history_bounds)
  for _, gate in ipairs(seen) do
    if is_stale(unpack(gate)) then return -1 end
  end
  local freed = 0
  for position, change in ipairs(changes) do
    local name, holders, review_at, claims, wanted = unpack(change, 1, 5)
    local allowed = math.min(wanted, 5 * STEP - freed)
    freed = freed + free(name, allowed)
    if allowed < wanted and is_holding(name) then review_at = now end -- The next review goes on.
    hold(name, claims)
    store_gate(name, version, holders, opaque(position), review_at)
    commit()
  end
  trim_history(history_bounds, STEP)
  return freed
end

function operations.gates_to_review(due_only, after, limit)
  if due_only then
    local due = up_to(P .. 'reviews', now, STEP)
    zadd(P .. 'gates-due', 0, due)
    drop_first(P .. 'reviews', #due)
    commit()
    if #due == STEP then return false end
  end
  local index = P .. (due_only and 'gates-due' or 'gate-names')
  return call('ZRANGE', index, '(' .. after, '+', 'BYLEX', 'LIMIT', '0', limit)
end
