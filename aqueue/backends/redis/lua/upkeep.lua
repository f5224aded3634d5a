-- Work that time brings about. Each call does a bounded amount, and commits it.

local function set_overdue_aside()
  local ids = up_to(P .. 'deadlines', now, STEP)
  for _, run in ipairs(pop(P .. 'deadlines', ids)) do
    leave(run)
    run.state.overdue = true
    zadd(P .. 'aside:' .. run.state.queue, 0, run.ids)
    zadd(P .. 'overdue', run.state.deadline, run.ids)
    save(run)
  end
  commit()
  return #ids
end

local function make_due_ready(queue, limit)
  local scheduled, ready = P .. 'scheduled:' .. queue, P .. 'ready:' .. queue
  local members = up_to(scheduled, now, limit)
  for _, member in ipairs(members) do
    zadd(ready, struct.unpack('>d', member), {string.sub(member, 9)})
  end
  drop_first(scheduled, #members)
  commit()
  return #members
end

-- True once the ready index of each queue holds just the jobs that may start now. Until then the
-- operation returns nothing and is called again, so other clients get their turn in between.
local function catch_up(queues)
  local budget = STEP - set_overdue_aside()
  for _, queue in ipairs(queues) do
    if budget == 0 then break end
    budget = budget - make_due_ready(queue, budget)
  end
  return budget > 0
end

-- Deletes the oldest finished jobs, of whatever queue and status, until both bounds are met.
local function trim_history(bounds, budget)
  local oldest = P .. 'oldest'
  while budget > 0 do
    local totals = call('HMGET', P .. 'meta', 'history_count', 'history_bytes')
    local count, bytes = tonumber(totals[1]) or 0, tonumber(totals[2]) or 0
    local extra_jobs, extra_bytes = count - bounds[1], bytes - bounds[2]
    if extra_jobs <= 0 and extra_bytes <= 0 then return end
    local heads = call('ZRANGE', oldest, '0', '1', 'WITHSCORES')
    local key = heads[1]
    if not key then -- Someone deleted the history's keys, so its totals are void.
      call('HDEL', P .. 'meta', 'history_count', 'history_bytes')
      return
    end
    local estimate = math.max(extra_jobs, math.ceil(extra_bytes * count / bytes), 1)
    local ids = up_to(key, tonumber(heads[4]) or NEVER, math.min(estimate, budget))
    local runs, missing = load(ids)
    remove('ZREM', key, missing)
    for _, run in ipairs(runs) do
      local each = weight(run.state)
      local needed = math.min(#run.ids, math.max(extra_jobs, math.ceil(extra_bytes / each)))
      if needed <= 0 then break end
      extra_jobs, extra_bytes = extra_jobs - needed, extra_bytes - needed * each
      run.ids = {unpack(run.ids, 1, needed)}
      delete(run)
    end
    commit()
    local first = first_score(key)
    if first == NEVER then call('ZREM', oldest, key) else call('ZADD', oldest, exact(first), key) end
    budget = budget - math.max(#ids, 1)
  end
end

