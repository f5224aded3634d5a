-- Gates are read, revised by the client, and written back only if nobody else wrote meanwhile.
-- A gate is stored as its version, its holders (pairs of id and token), its state and review time.

local GATES = P .. 'gates'

local function load_gates(names)
  local gates = hmget(GATES, names)
  for i = 1, #names do gates[i] = gates[i] and cmsgpack.unpack(gates[i]) or {0, {}, '', 0} end
  return gates
end

local function drop_past_holders(gates)
  local ids, states = {}, {}
  for _, gate in ipairs(gates) do
    for _, holder in ipairs(gate[2]) do ids[#ids + 1] = holder[1] end
  end
  for _, run in ipairs((load(ids))) do
    for _, id in ipairs(run.ids) do states[id] = run.state end
  end
  for _, gate in ipairs(gates) do
    local live = {}
    for _, holder in ipairs(gate[2]) do
      local state = states[holder[1]]
      if state and is_held_under(state, holder[2]) then live[#live + 1] = holder end
    end
    gate[2] = live
  end
end

local function is_holding(name)
  return call('ZCARD', P .. 'held:' .. name) > 0
end

function operations.read_gates(names)
  local gates = load_gates(names)
  drop_past_holders(gates)
  for i, gate in ipairs(gates) do
    gate[4], gate[5] = exact(gate[4]), is_holding(names[i]) and 1 or 0
  end
  return {exact(now), gates}
end

local function is_stale(gate, name, version, holders, will_hold)
  if gate[1] ~= version then return true end
  if not will_hold or is_holding(name) then return false end
  -- A holder that left since the read saw nobody to make way for, and won't look again.
  drop_past_holders({gate})
  return #gate[2] ~= holders
end

local function free(name, count)
  local key, freed, uncounted = P .. 'held:' .. name, 0, 0
  while freed < count + math.min(uncounted, STEP) do
    local members = call('ZRANGE', key, '0', count + uncounted - freed - 1)
    if #members == 0 then break end
    freed = freed + #members
    for _, run in ipairs(pop(key, members)) do
      uncounted = uncounted + #run.ids * call('SISMEMBER', P .. 'paused', run.state.queue)
      leave(run)
      enter_pending(run)
    end
  end
  return freed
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
  local names = {}
  for i, gate in ipairs(seen) do names[i] = gate[1] end
  for i, gate in ipairs(load_gates(names)) do
    if is_stale(gate, unpack(seen[i])) then return -1 end
  end
  local freed = 0
  for position, change in ipairs(changes) do
    local name, holders, review_at, claims, wanted = unpack(change, 1, 5)
    local allowed = math.min(wanted, 5 * STEP - freed)
    freed = freed + free(name, allowed)
    if allowed < wanted and is_holding(name) then review_at = now end -- The next review goes on.
    hold(name, claims)
    store_gate(name, version, holders, opaque(position), review_at)
  end
  commit()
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
