-- The latest tick of each cron schedule.
CREATE TABLE IF NOT EXISTS aqueue_marks (
    name varbinary(1024) NOT NULL PRIMARY KEY,
    value blob NOT NULL
) ENGINE = InnoDB, ROW_FORMAT = DYNAMIC;
