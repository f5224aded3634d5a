-- Times are seconds since 1970. A pending job is 'ready', 'scheduled' or 'held' by a limit.
CREATE TABLE aqueue_jobs (
    run_at real NOT NULL,
    scheduled_for real NOT NULL,
    created_at real NOT NULL,
    priority integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    token bigint,
    lease_until real,
    expires_at real,
    finished_at real,
    died boolean NOT NULL DEFAULT false,
    cancel_requested boolean NOT NULL DEFAULT false,
    unique_waiting boolean NOT NULL,
    id text NOT NULL PRIMARY KEY,
    state text NOT NULL,
    queue text NOT NULL,
    name text NOT NULL,
    unique_slot text,
    gate text,
    worker_retry text,
    error text,
    options blob NOT NULL,
    progress blob,
    result blob,
    args blob NOT NULL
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
CREATE TABLE aqueue_paused (queue text NOT NULL PRIMARY KEY);
CREATE TABLE aqueue_gates (
    gate text NOT NULL PRIMARY KEY,
    holders blob NOT NULL,
    state blob NOT NULL,
    holding boolean NOT NULL,
    review_at real NOT NULL
);
