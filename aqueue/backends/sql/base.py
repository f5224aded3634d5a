"""All that the SQL dialects share."""

from aqueue.backends.sql.control import SqlControl
from aqueue.backends.sql.gates import SqlGates
from aqueue.backends.sql.history import SqlHistory
from aqueue.backends.sql.transactions import SqlTransactions


class SqlBackend(SqlHistory, SqlControl, SqlGates, SqlTransactions):
    """A dialect adds `insert`, its wake-ups, and quicker forms of the hot statements."""
