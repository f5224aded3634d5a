-- `args` holds sensitive values in full: guard this table as you do the queue.
CREATE TABLE aqueue_failed_jobs (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    id text COLLATE "C" NOT NULL PRIMARY KEY,
    job_id text COLLATE "C" NOT NULL,
    connection text COLLATE "C",
    queue text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    attempts integer NOT NULL,
    status text COLLATE "C" NOT NULL,
    exception text COLLATE "C" NOT NULL,
    message text NOT NULL,
    failed_at double precision NOT NULL,
    scheduled_for double precision NOT NULL,
    expires_at double precision,
    options bytea NOT NULL,
    args bytea NOT NULL
);
CREATE INDEX aqueue_failed_jobs_oldest ON aqueue_failed_jobs (failed_at, seq);
CREATE INDEX aqueue_failed_jobs_job ON aqueue_failed_jobs (job_id);
