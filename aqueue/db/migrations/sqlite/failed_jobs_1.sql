-- `args` holds sensitive values in full: guard this table as you do the queue.
CREATE TABLE aqueue_failed_jobs (
    seq integer PRIMARY KEY,
    id text NOT NULL UNIQUE,
    job_id text NOT NULL,
    connection text,
    queue text NOT NULL,
    name text NOT NULL,
    attempts integer NOT NULL,
    status text NOT NULL,
    exception text NOT NULL,
    message text NOT NULL,
    failed_at real NOT NULL,
    scheduled_for real NOT NULL,
    expires_at real,
    options blob NOT NULL,
    args blob NOT NULL
);
CREATE INDEX aqueue_failed_jobs_oldest ON aqueue_failed_jobs (failed_at);
CREATE INDEX aqueue_failed_jobs_job ON aqueue_failed_jobs (job_id);
