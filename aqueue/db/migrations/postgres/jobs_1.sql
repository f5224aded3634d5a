-- Times are seconds since 1970. A pending job is 'ready', 'scheduled' or 'held' by a limit.
CREATE TABLE aqueue_jobs (
    run_at double precision NOT NULL,
    scheduled_for double precision NOT NULL,
    created_at double precision NOT NULL,
    priority integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    token bigint,
    lease_until double precision,
    expires_at double precision,
    finished_at double precision,
    died boolean NOT NULL DEFAULT false,
    cancel_requested boolean NOT NULL DEFAULT false,
    unique_waiting boolean NOT NULL,
    id text COLLATE "C" NOT NULL PRIMARY KEY,
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    unique_slot text COLLATE "C",
    gate text COLLATE "C",
    worker_retry text,
    error text,
    options bytea NOT NULL,
    progress bytea,
    result bytea,
    args bytea NOT NULL
) WITH (
    -- By default a vacuum waits for a fifth of the table to be dead, and history inflates that.
    autovacuum_vacuum_scale_factor = 0.01,
    autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 1
);
CREATE INDEX aqueue_jobs_ready ON aqueue_jobs (queue, priority DESC, run_at, id)
    WHERE state = 'ready';
CREATE INDEX aqueue_jobs_scheduled ON aqueue_jobs (run_at) WHERE state = 'scheduled';
CREATE INDEX aqueue_jobs_held ON aqueue_jobs (gate, priority DESC, run_at, id) WHERE state = 'held';
CREATE INDEX aqueue_jobs_leased ON aqueue_jobs (lease_until) WHERE state = 'in_progress';
CREATE INDEX aqueue_jobs_deadline ON aqueue_jobs (expires_at)
    WHERE expires_at IS NOT NULL AND lease_until IS NULL AND finished_at IS NULL;
CREATE INDEX aqueue_jobs_finished ON aqueue_jobs (state, finished_at, queue, name)
    WHERE finished_at IS NOT NULL;
CREATE UNIQUE INDEX aqueue_jobs_unique ON aqueue_jobs (unique_slot) WHERE unique_slot IS NOT NULL;
CREATE TABLE aqueue_paused (queue text COLLATE "C" NOT NULL PRIMARY KEY);
CREATE TABLE aqueue_gates (
    gate text COLLATE "C" NOT NULL PRIMARY KEY,
    holders bytea NOT NULL,
    state bytea NOT NULL,
    holding boolean NOT NULL,
    review_at double precision NOT NULL
) WITH (fillfactor = 50);
