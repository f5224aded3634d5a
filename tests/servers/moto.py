import importlib.metadata
import importlib.util
import os
import sys
from contextlib import closing

from tests.servers.base import HOST, NotInstalledError, Server

REGION = "us-east-1"


def use_dummy_credentials():
    """Keep the AWS SDK, here and in child processes, from looking for a real account."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION=REGION,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


class Moto(Server):
    """moto's imitation of SQS. It keeps messages in memory, so a restart loses them."""

    def __init__(self):
        if importlib.util.find_spec("moto") is None:
            raise NotInstalledError('moto (pip install ".[dev]")')
        import botocore.session

        super().__init__()
        use_dummy_credentials()
        self._session = botocore.session.Session()
        self.endpoint = f"http://{HOST}:{self.port}"

    def client(self):
        """A synchronous SQS client."""
        return self._session.create_client("sqs", REGION, endpoint_url=self.endpoint)

    def version(self):
        return f"moto {importlib.metadata.version('moto')}"

    def _own_url(self):
        return f"sqs://?region={REGION}&endpoint={self.endpoint}"

    def _launch(self):
        self._spawn(sys.executable, "-m", "moto.server", "-H", HOST, "-p", self.port)

    def _drop_namespace(self, name):
        with closing(self.client()) as client:
            for queue in client.list_queues(QueueNamePrefix=name).get("QueueUrls", []):
                client.delete_queue(QueueUrl=queue)
