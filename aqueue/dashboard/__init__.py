"""A web dashboard: `create(app, auth=...)` gives an ASGI app to serve, or to mount anywhere."""

from aqueue.support.drivers import needing_extra

with needing_extra("dashboard", "the dashboard"):
    from aqueue.dashboard.routes import create
    from aqueue.dashboard.security import Auth, TokenAuth

__all__ = ["Auth", "TokenAuth", "create"]
