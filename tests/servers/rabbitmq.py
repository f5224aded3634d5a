import os
import secrets
import socket
from pathlib import Path

from tests.servers.base import HOST, Server, find_program, unique_name

# AMQP can't list queues, and rabbitmqctl takes a second to start, so the node does this itself.
DROP_NAMESPACE = """
Ours = fun({resource, _, _, Name}) -> binary:match(Name, <<"%s">>) =/= nomatch end,
[catch rabbit_amqqueue:delete(Queue, false, false, <<"tests">>)
 || Queue <- rabbit_amqqueue:list(), Ours(amqqueue:get_name(Queue))],
[catch rabbit_exchange:delete(Exchange, false, <<"tests">>)
 || Exchange <- rabbit_exchange:list_names(), Ours(Exchange)],
ok
"""


class RabbitMQ(Server):
    """A node with its own name, port mapper and files. `settings` go in its rabbitmq.conf."""

    def __init__(self, **settings):
        # What Debian puts on PATH is a wrapper that switches to the system node's account.
        server = find_program("rabbitmq-server", package="rabbitmq-server")
        is_wrapper = server.resolve().name == "rabbitmq-script-wrapper"
        self._programs = server.resolve().parent if is_wrapper else server.parent
        erlang = find_program("erl", package="rabbitmq-server").resolve().parent
        beside_erlang = [erlang, *erlang.parent.glob("erts-*/bin")]
        self._epmd = find_program("epmd", package="erlang-base", also_in=beside_erlang)
        self._erl_call = find_program("erl_call", package="erlang-base", also_in=beside_erlang)
        super().__init__()
        self.node = f"{unique_name()}@localhost"
        self._cookie = secrets.token_hex(16)
        self._epmd_port, self._node_port = self._reserve_port(), self._reserve_port()
        self._settings = {"listeners.tcp.1": f"{HOST}:{self.port}", **settings}

    def ctl(self, *arguments):
        """Run rabbitmqctl on this node, and return what it printed."""
        self._refuse_if_given()
        command = [self._programs / "rabbitmqctl", "-n", self.node, "-q", *arguments]
        return self._run(*command, env=self._environment())

    def evaluate(self, erlang):
        """Evaluate expressions on this node, far quicker than `ctl("eval", ...)`."""
        self._refuse_if_given()
        answer = self._run(
            *(self._erl_call, "-address", f"{HOST}:{self._node_port}", "-c", self._cookie),
            *("-R", "-e"),
            stdin=f"{erlang.strip()}.\n",
            env=self._environment(),
        )
        if not answer.startswith("{ok, "):
            raise RuntimeError(f"RabbitMQ answered {answer}")
        return answer.strip().removeprefix("{ok, ").removesuffix("}")

    def save_queue_names(self):
        """The server takes up to half a second to save the name of a new queue."""
        self.evaluate("[dets:sync(Table) || Table <- dets:all()], ok")

    def version(self):
        return "RabbitMQ " + self.evaluate("rabbit_misc:version()").strip('"')

    def _own_url(self):
        return f"amqp://guest:guest@{HOST}:{self.port}/"

    def _environment(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RABBITMQ", "ERL"))}
        loopback = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        frugal = "+S 2:2 +SDcpu 1:1 +sbwt none +sbwtdcpu none +sbwtdio none"
        # A delayed message that is due as the node starts waits this long; 3 minutes by default.
        prompt = "-rabbit dead_letter_worker_publisher_confirm_timeout 10000"
        return inherited | {
            "HOME": str(self.directory),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{loopback} {frugal} {prompt}",
            "RABBITMQ_CTL_ERL_ARGS": f"{loopback} {frugal}",
        }

    def _initialise(self):
        files = {
            ".erlang.cookie": self._cookie,
            "enabled_plugins": "[].\n",
            "rabbitmq-env.conf": "",
            "rabbitmq.conf": "".join(f"{k} = {v}\n" for k, v in self._settings.items()),
        }
        for name, text in files.items():
            path = Path(self.directory, name)
            path.write_text(text)
            path.chmod(0o600)

    def _launch(self):
        self._spawn(self._epmd, "-port", self._epmd_port, env=self._environment())
        self._spawn(self._programs / "rabbitmq-server", env=self._environment())

    def _is_ready(self):
        try:
            with socket.create_connection((HOST, self.port), timeout=5) as probe:
                probe.sendall(b"AMQP\x00\x00\x09\x01")
                return bool(probe.recv(1)) and self.evaluate("rabbit:is_running()") == "true"
        except OSError:
            return False

    def _drop_namespace(self, name):
        # A given server's queues can't be listed, so they stay. Their names start with "aqtest".
        if not self.given_url:
            self.evaluate(DROP_NAMESPACE % name)
