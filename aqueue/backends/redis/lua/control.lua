-- What people do to jobs and queues.

function operations.cancel(id, history_bounds)
  local run = load({id})[1]
  local status = run and run.state.status
  if status ~= 'pending' and status ~= 'in_progress' then return 0 end
  run.state.cancel_requested = true
  if status == 'pending' then
    leave(run)
    enter_history(run, 'cancelled')
  else
    save(run)
  end
  commit()
  trim_history(history_bounds, STEP)
  return 1
end

function operations.set_paused(queue, paused)
  call(paused and 'SADD' or 'SREM', P .. 'paused', queue)
  to_wake[queue] = not paused
  commit()
  return true
end

local function delete_first(key, members)
  for _, run in ipairs(pop(key, members)) do delete(run) end
  commit()
  return #members
end

function operations.clear(queue, limit)
  local dropped = 0
  for _, index in ipairs({'ready:', 'scheduled:', 'aside:'}) do
    local key = P .. index .. queue
    dropped = dropped + delete_first(key, up_to(key, NEVER, limit - dropped))
  end
  return dropped
end

function operations.prune(queue, status, before, limit)
  local key = P .. status .. ':' .. queue
  return delete_first(
    key, call('ZRANGE', key, '-inf', '(' .. exact(before), 'BYSCORE', 'LIMIT', '0', limit))
end
