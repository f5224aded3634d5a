-- The head of every script. Each key starts with "{prefix}:", so a cluster keeps them together.
--
--   meta                   hash  format version, and the count and bytes of the history
--   queues, paused         set   queue names
--   data                   hash  ID -> envelope; ID:error, ID:result, ID:progress. Never parsed here
--   states                 hash  ID -> state (see states.lua)
--   slots                  hash  unique slot -> ID
--
-- A job is in exactly one of these. RANK is the due time in 8 bytes that sort, and then the ID.
--
--   ready:QUEUE            zset  RANK, by negated priority: claim order
--   scheduled:QUEUE        zset  the negated priority in 8 bytes and RANK, by due time
--   aside:QUEUE            zset  ID of a pending job that is held at a gate or is overdue
--   leases                 zset  ID, by the end of its lease
--   STATUS:QUEUE           zset  ID, by when it finished; STATUS is completed, failed, ...
--
-- Further indexes:
--
--   deadlines, overdue     zset  ID of a pending job, by its deadline: ahead, and known to be past
--   running                hash  queue -> how many of its jobs are in progress
--   oldest                 zset  each STATUS:QUEUE key, by a time no later than its first job's
--   gates                  hash  gate -> version, holders, state, review time
--   gate-names, gates-due  zset  gate, in name order: all, and those whose review is known to be due
--   reviews                zset  the other gates, by review time
--   held:GATE              zset  as ready:QUEUE
--   marks                  hash  name -> value
--   wake:QUEUE             shard channel
--
-- KEYS[1] is the bare prefix. No such key exists, so while a cluster moves the slot it turns each
-- script away whole, and none can stop halfway at a key that has already left.
-- ARGV is the operation's name, its arguments in MessagePack, then any opaque values.

local P = KEYS[1]
local call = redis.call
local operations = {}

-- The most jobs that a script moves beyond those it was asked about.
local STEP = 1000
local NEVER = math.huge

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local function opaque(position)
  return ARGV[2 + position]
end

-- Lua's own conversion keeps 14 digits, too few for microseconds.
local function exact(number)
  return string.format('%.17g', number)
end

