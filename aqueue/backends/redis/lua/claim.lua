-- Leasing jobs: to run them, or to take them over.

-- Lua copies and hashes every string it sees, so the client reads larger envelopes for itself.
local LARGEST_INLINE = 4096

-- The time, the runs, and in their order each envelope that is small enough.
local function deliver(runs)
  commit()
  local small, n = {}, 0
  for _, run in ipairs(runs) do
    if run.state.size <= LARGEST_INLINE then
      local ids = run.ids
      for i = 1, #ids do small[n + i] = ids[i] end
      n = n + #ids
    end
  end
  return {exact(now), show(runs), hmget(DATA, small)}
end

-- Adds to the reply the time at which the next job is due, if it came up short.
function operations.claim(queues, limit, lease, token, worker_retry)
  local open = {}
  for _, queue in ipairs(queues) do
    if call('SISMEMBER', P .. 'paused', queue) == 0 then open[#open + 1] = queue end
  end
  if not catch_up(open) then return false end

  local claimed, next_due = {}, NEVER
  for _, queue in ipairs(open) do
    if limit <= 0 then break end
    local ready = P .. 'ready:' .. queue
    local members = call('ZRANGE', ready, '0', limit - 1)
    limit = limit - #members
    for _, run in ipairs(pop(ready, members)) do
      local state = run.state
      state.attempts, state.worker_retry = state.attempts + 1, worker_retry
      if state.slot_until_claim then free_slot(state) end
      leave_deadlines(run)
      enter_lease(run, token, lease)
      claimed[#claimed + 1] = run
    end
    if limit > 0 then next_due = math.min(next_due, first_score(P .. 'scheduled:' .. queue)) end
  end
  local reply = deliver(claimed)
  reply[4] = next_due ~= NEVER and exact(next_due)
  return reply
end

local function take_over(runs, lease, token)
  for _, run in ipairs(runs) do
    leave(run)
    enter_lease(run, token, lease)
  end
  return deliver(runs)
end

function operations.take_abandoned(limit, lease, token, spare_tokens)
  local spare, taken, offset = {}, {}, 0
  for _, own in ipairs(spare_tokens) do spare[own] = true end
  while limit > 0 do
    local ids = call('ZRANGE', LEASES, '-inf', exact(now), 'BYSCORE', 'LIMIT', offset, limit)
    if #ids == 0 then break end
    offset = offset + #ids
    local runs, missing = load(ids)
    remove('ZREM', LEASES, missing)
    for _, run in ipairs(runs) do
      if not spare[run.state.token] then
        taken[#taken + 1], limit = run, limit - #run.ids
      end
    end
  end
  return take_over(taken, lease, token)
end

function operations.take_overdue(limit, lease, token)
  local overdue = P .. 'overdue'
  if set_overdue_aside() == STEP and call('ZCARD', overdue) < limit then return false end
  return take_over(pop(overdue, up_to(overdue, NEVER, limit)), lease, token)
end
