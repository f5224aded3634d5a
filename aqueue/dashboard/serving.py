"""The dashboard on a server of its own."""

import socket
from collections.abc import Callable
from typing import Any

from aqueue import ConfigurationError, JobQueue
from aqueue.dashboard.routes import create
from aqueue.dashboard.security import TokenAuth
from aqueue.support.drivers import needing_extra
from aqueue.worker.process import on_stop_signal

with needing_extra("dashboard", "the dashboard"):
    import uvicorn

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
#: For a change that is under way at a stop.
_GRACE_SECONDS = 10


async def serve(app: JobQueue[Any], host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. `announce` is given the address, with a new token."""
    if not (host := host.strip().strip("[]")):
        raise ValueError("the host is empty; use 0.0.0.0 to listen on every interface")
    auth = TokenAuth()
    config = uvicorn.Config(
        create(app, auth=auth),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    # The server has handlers of its own, but once it has stopped it passes the signal on to these.
    on_stop_signal(lambda: setattr(server, "should_exit", True))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigurationError(
            f"the dashboard can't listen on {host}:{port}: {error.strerror}"
        ) from None
    with listener:
        shown = _LOOPBACK_OF.get(host, host)
        shown = f"[{shown}]" if ":" in shown else shown
        announce(f"http://{shown}:{listener.getsockname()[1]}/?token={auth.token}")
        await server.serve([listener])
