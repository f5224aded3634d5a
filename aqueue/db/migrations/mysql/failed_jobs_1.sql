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
