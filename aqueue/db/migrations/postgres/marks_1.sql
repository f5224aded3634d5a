-- The latest tick of each cron schedule.
CREATE TABLE aqueue_marks (name text COLLATE "C" NOT NULL PRIMARY KEY, value bytea NOT NULL);
