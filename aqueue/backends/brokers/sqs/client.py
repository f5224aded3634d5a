"""Requests to SQS through aiobotocore: one try each, with its errors turned into aqueue's."""

import asyncio
import time
from contextlib import AsyncExitStack
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore import exceptions

from aqueue.model.errors import (
    AqueueError,
    BackendError,
    ConfigurationError,
    PayloadTooLargeError,
    SchemaError,
    TransientError,
    UnavailableError,
)
from aqueue.model.text import printable
from aqueue.support.urls import Url

_MISSING = ("NonExistentQueue", "QueueDoesNotExist")
_BUSY = ("Throttl", "OverLimit", "RequestLimitExceeded", "RequestTimeout", "ServiceUnavailable")
_BAD_LOGIN = ("InvalidClientTokenId", "InvalidSecurity", "Signature", "Unrecognized")
#: The `Date` header has whole seconds, so a smaller difference says nothing about the clocks.
_LEAST_SKEW = 3.0


class DeniedError(ConfigurationError):
    """The credentials are good, but lack a permission."""


class Client:
    def __init__(self, url: Url, wait: int) -> None:
        self._url = url
        self._wait = wait
        self._lock = asyncio.Lock()
        self._resources = AsyncExitStack()
        self._client: Any = None
        #: How far the service's clock is ahead of this machine's, if it is clearly off.
        self.skew = 0.0

    async def open(self) -> None:
        async with self._lock:
            if self._client is not None:
                return
            config = AioConfig(
                retries={"total_max_attempts": 1},
                connect_timeout=self._url.timeout,
                read_timeout=self._url.timeout + self._wait,
                max_pool_connections=0,  # No limit: long polls mustn't keep deletes waiting.
                parameter_validation=False,
            )
            option = self._url.options.get
            try:
                self._client = await self._resources.enter_async_context(
                    get_session().create_client(
                        "sqs", option("region"), endpoint_url=option("endpoint"), config=config
                    )
                )
            except exceptions.NoRegionError:
                raise ConfigurationError(
                    "SQS needs a region: use sqs://?region=eu-west-1, or set AWS_DEFAULT_REGION"
                ) from None
            except (exceptions.BotoCoreError, ValueError) as error:
                raise ConfigurationError(printable(f"SQS can't be used: {error}")) from None

    async def close(self) -> None:
        self._client = None
        await self._resources.aclose()

    async def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        if self._client is None:
            await self.open()
        began = time.time()
        try:
            reply: dict[str, Any] = await getattr(self._client, operation)(**parameters)
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            details = error.response.get("Error", {})
            raise refusal(details, is_ours=status < 500 and status != 429) from None
        except (
            exceptions.EndpointConnectionError,
            exceptions.ConnectTimeoutError,
            exceptions.SSLError,
        ) as error:
            raise UnavailableError(f"SQS can't be reached: {error}") from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            aiohttp.ClientError,
            OSError,
        ) as error:
            raise TransientError(
                f"the connection to SQS was lost ({type(error).__name__})"
            ) from None
        except exceptions.BotoCoreError as error:
            raise ConfigurationError(printable(f"SQS can't be used: {error}")) from None
        self._compare_clocks(reply, began)
        return reply

    def _compare_clocks(self, reply: dict[str, Any], began: float) -> None:
        date = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date")
        now = time.time()
        if date and now - began < 1:
            skew = parsedate_to_datetime(date).timestamp() + 0.5 - now
            if abs(skew - self.skew) > _LEAST_SKEW:
                self.skew = skew if abs(skew) > _LEAST_SKEW else 0.0


def refusal(details: dict[str, Any], *, is_ours: bool) -> AqueueError:
    """The error for a refused request, or for one entry of a batch."""
    code = str(details.get("Code", ""))
    # What it says about a message's contents may quote them.
    message = "" if code == "InvalidMessageContents" else details.get("Message", "")
    text = printable(f"SQS answered {code}: {message}"[:400].removesuffix(": "))
    if any(name in code for name in _MISSING):
        return SchemaError(text)
    if not is_ours or any(name in code for name in _BUSY):
        return TransientError(text)
    if "AccessDenied" in code:
        return DeniedError(text)
    if any(name in code for name in _BAD_LOGIN):
        return ConfigurationError(text)
    if "must be shorter than" in text:  # The queue's own MaximumMessageSize.
        return PayloadTooLargeError(text)
    return BackendError(text)
