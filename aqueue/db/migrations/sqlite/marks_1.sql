-- The latest tick of each cron schedule.
CREATE TABLE aqueue_marks (name text NOT NULL PRIMARY KEY, value blob NOT NULL);
