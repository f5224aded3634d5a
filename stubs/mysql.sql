CREATE TABLE IF NOT EXISTS aqueue_schema (
    part varchar(32) NOT NULL PRIMARY KEY,
    version integer NOT NULL
);

-- Times are seconds since 1970. A pending job is 'ready', 'scheduled' or 'held' by a limit.
-- Names are binary so that they compare exactly, whatever the server's collation.
CREATE TABLE IF NOT EXISTS aqueue_jobs (
    id varbinary(32) NOT NULL PRIMARY KEY,
    state enum(
        'completed', 'failed', 'expired', 'cancelled', 'in_progress', 'held', 'scheduled', 'ready'
    ) NOT NULL DEFAULT 'ready',
    created_at double NOT NULL
        DEFAULT (timestampdiff(MICROSECOND, DATE '1970-01-01', utc_timestamp(6)) / 1e6),
    run_at double NOT NULL DEFAULT (created_at),
    scheduled_for double NOT NULL DEFAULT (run_at),
    priority integer NOT NULL DEFAULT 0,
    attempts integer NOT NULL DEFAULT 0,
    token bigint,
    lease_until double,
    expires_at double,
    finished_at double,
    died boolean NOT NULL DEFAULT false,
    cancel_requested boolean NOT NULL DEFAULT false,
    unique_waiting boolean NOT NULL DEFAULT false,
    queue varbinary(64) NOT NULL,
    name varbinary(200) NOT NULL,
    unique_slot varbinary(32),
    gate varbinary(255),
    worker_retry varbinary(255),
    error text,
    options blob NOT NULL,
    progress longblob,
    result longblob,
    args longblob NOT NULL,
    -- There are no partial indexes, and every index costs every job. These three columns give each
    -- state its own order within one index.
    lane varbinary(255) AS (
        CASE state WHEN 'ready' THEN queue WHEN 'held' THEN gate ELSE '' END
    ) STORED,
    turn integer AS (CASE WHEN state IN ('ready', 'held') THEN -priority ELSE 0 END) STORED,
    moment double AS (coalesce(finished_at, lease_until, run_at)) STORED,
    deadline double AS (
        CASE WHEN lease_until IS NULL AND finished_at IS NULL THEN expires_at END
    ) STORED,
    INDEX aqueue_jobs_line (state, lane, turn, moment, id, queue, name, expires_at),
    INDEX aqueue_jobs_deadline (deadline)
) ENGINE = InnoDB, ROW_FORMAT = DYNAMIC, CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The latest job to take each unique slot. A unique index on aqueue_jobs would lock gaps.
CREATE TABLE IF NOT EXISTS aqueue_slots (
    slot varbinary(32) NOT NULL PRIMARY KEY,
    job_id varbinary(32) NOT NULL
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS aqueue_paused (queue varbinary(64) NOT NULL PRIMARY KEY) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS aqueue_gates (
    gate varbinary(255) NOT NULL PRIMARY KEY,
    holders longblob NOT NULL,
    state longblob NOT NULL,
    holding boolean NOT NULL,
    review_at double NOT NULL
) ENGINE = InnoDB, ROW_FORMAT = DYNAMIC;

INSERT INTO aqueue_schema (part, version) VALUES ('jobs', 1);

-- `args` holds sensitive values in full: guard this table as you do the queue.
CREATE TABLE IF NOT EXISTS aqueue_failed_jobs (
    seq bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
    id varbinary(32) NOT NULL,
    job_id varbinary(255) NOT NULL,
    connection varbinary(64),
    queue varbinary(255) NOT NULL,
    name varbinary(255) NOT NULL,
    attempts integer NOT NULL,
    status varbinary(16) NOT NULL,
    exception varbinary(255) NOT NULL,
    message text NOT NULL,
    failed_at double NOT NULL,
    scheduled_for double NOT NULL,
    expires_at double,
    options longblob NOT NULL,
    args longblob NOT NULL,
    UNIQUE INDEX aqueue_failed_jobs_id (id),
    INDEX aqueue_failed_jobs_oldest (failed_at, seq),
    INDEX aqueue_failed_jobs_job (job_id)
) ENGINE = InnoDB, ROW_FORMAT = DYNAMIC, CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

INSERT INTO aqueue_schema (part, version) VALUES ('failed_jobs', 1);

-- The latest tick of each cron schedule.
CREATE TABLE IF NOT EXISTS aqueue_marks (
    name varbinary(1024) NOT NULL PRIMARY KEY,
    value blob NOT NULL
) ENGINE = InnoDB, ROW_FORMAT = DYNAMIC;

INSERT INTO aqueue_schema (part, version) VALUES ('marks', 1);
