-- Changes to a job in progress. Each is conditional on the token it is held under.

local function apply(run, status, delay, message, refund, died, result, keep_completed)
  local state = run.state
  if status == 'completed' and not keep_completed then return delete(run) end
  leave(run)
  state.settled_token, state.died = state.token, died
  if refund then state.attempts = state.attempts - 1 else attach(run, 'error', message) end
  attach(run, 'result', result)
  if status ~= 'pending' then
    enter_history(run, status)
  elseif state.cancel_requested then
    enter_history(run, 'cancelled')
  else
    -- A job that is just handed back keeps its place in line.
    if delay > 0 or not refund then state.due = now + delay end
    enter_pending(run)
  end
end

-- A group is an outcome and the ids that share it; a result is named by its opaque value's position.
-- Returns pairs of a token and an id whose outcome was not stored.
function operations.settle(groups, keep_completed, repeated, history_bounds)
  local lost, settled = {}, 0
  local function lose(token, ids)
    for _, id in ipairs(ids) do lost[#lost + 1] = {token, id} end
  end
  for _, group in ipairs(groups) do
    local token, status, delay, message, refund, died, result, ids = unpack(group, 1, 8)
    local runs, missing = load(ids)
    for _, run in ipairs(runs) do
      if is_held_under(run.state, token) then
        apply(run, status, delay, message, refund, died, result and opaque(result), keep_completed)
        settled = settled + #run.ids
      elseif not (repeated and run.state.settled_token == token) then
        lose(token, run.ids)
      end
    end
    -- The earlier try may itself have deleted them, or their history may be trimmed by now.
    if not repeated then lose(token, missing) end
  end
  commit()
  trim_history(history_bounds, settled + STEP)
  return lost
end

-- A group is a token and ids. Returns pairs of a token and an id that is no longer held under it.
function operations.renew(groups, lease)
  local lost, ends = {}, exact(now + lease)
  for _, group in ipairs(groups) do
    local token, kept = group[1], {}
    local runs, missing = load(group[2])
    for _, run in ipairs(runs) do
      local held = is_held_under(run.state, token)
      for _, id in ipairs(run.ids) do
        if held then
          kept[#kept + 1], kept[#kept + 2] = ends, id
        else
          missing[#missing + 1] = id
        end
      end
    end
    if #kept > 0 then call('ZADD', LEASES, 'GT', unpack(kept)) end
    for _, id in ipairs(missing) do lost[#lost + 1] = {token, id} end
  end
  return lost
end

-- A report is an id and a token; the opaque values are their contents.
function operations.save_progress(reports)
  for position, report in ipairs(reports) do
    local run = load({report[1]})[1]
    if run and is_held_under(run.state, report[2]) then
      attach(run, 'progress', opaque(position))
      save(run)
    end
  end
  commit()
  return true
end
