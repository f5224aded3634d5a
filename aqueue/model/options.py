"""The options that users give a job or a push, checked and turned into a `Plan`."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, TypedDict, cast

import msgspec
from msgspec import UNSET, Struct, UnsetType

from aqueue.model.durations import Duration, to_seconds, to_timestamp
from aqueue.model.errors import UndecodableJobError
from aqueue.model.job import Plan
from aqueue.model.names import DEFAULT_QUEUE, check_connection, check_count, check_queue
from aqueue.model.retry import Retry, pack_retry, unpack_retry

DEFAULT_TIMEOUT = 3600.0
MAX_OPTIONS = 16 * 1024

UniqueWhile = Literal["unfinished", "waiting"]


class JobOptions(TypedDict, total=False):
    """What `@app.job(...)` takes, and a push may override."""

    queue: str
    connection: str | None
    retry: Retry | None
    timeout: Duration | None
    priority: int
    expires_in: Duration | None
    unique_key: str | None
    unique_while: UniqueWhile


class PushOptions(JobOptions, total=False):
    """What `job.using(...)` and `app.push(...)` take."""

    delay: Duration | None
    run_at: datetime | None
    expires_at: datetime | None
    metadata: Mapping[str, str] | None
    tx: object


class SavedOptions(Struct, frozen=True, omit_defaults=True):
    """The options that stay with a job, through its attempts and through its record."""

    retry: str | None = None
    timeout: float | UnsetType | None = UNSET
    priority: int = 0
    metadata: dict[str, str] = {}
    unique_key: str | None = None
    unique_while: UniqueWhile = "unfinished"

    def policy(self, worker_retry: str | None) -> Retry | None:
        """The job's own policy always wins over that of the worker that claimed it."""
        packed = self.retry or worker_retry
        return unpack_retry(packed) if packed else None


NO_OPTIONS = SavedOptions()
_decoder = msgspec.json.Decoder(SavedOptions)


def pack_options(saved: SavedOptions) -> bytes:
    try:
        packed = b"" if saved == NO_OPTIONS else msgspec.json.encode(saved)
    except UnicodeEncodeError:
        raise ValueError("metadata and unique_key can't hold a lone surrogate") from None
    if len(packed) > MAX_OPTIONS:
        raise ValueError(f"metadata and unique_key may take {MAX_OPTIONS} bytes together")
    return packed


@lru_cache(maxsize=256)
def unpack_options(packed: bytes) -> SavedOptions:
    try:
        saved = _decoder.decode(packed) if packed else NO_OPTIONS
        saved.policy(None)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UndecodableJobError(f"the job's options can't be read: {error}") from None
    return saved


def readable_options(packed: bytes) -> SavedOptions:
    """For showing a job: options that can't be read count as none."""
    try:
        return unpack_options(packed)
    except UndecodableJobError:
        return NO_OPTIONS


def unique_slot(name: str, key: str | None) -> str | None:
    if key is None:
        return None
    return hashlib.blake2b(f"{name}\0{key}".encode(), digest_size=16).hexdigest()


def refuse_unknown(options: Mapping[str, object], known: frozenset[str]) -> None:
    for name in sorted(options.keys() - known):
        from difflib import get_close_matches

        if name in PushOptions.__optional_keys__:
            hint = "; it belongs to a push: job.using(...)"
        else:
            hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, 1))
        raise TypeError(f"unknown option {name!r}{hint}")


def override(base: PushOptions, changes: PushOptions) -> PushOptions:
    """Apply `changes`. A time given either way replaces an earlier one given the other way."""
    merged: dict[str, Any] = dict(base)
    for pair in (("delay", "run_at"), ("expires_in", "expires_at")):
        if not changes.keys().isdisjoint(pair):
            merged.update(dict.fromkeys(pair))
    merged.update(changes)
    return cast(PushOptions, merged)


def make_plan(name: str, options: PushOptions) -> Plan:
    refuse_unknown(options, PushOptions.__optional_keys__)
    if (connection := options.get("connection")) is not None:
        check_connection(connection)
    delay, run_at = options.get("delay"), options.get("run_at")
    expires_in, expires_at = options.get("expires_in"), options.get("expires_at")
    if delay is not None and run_at is not None:
        raise ValueError("give delay or run_at, not both")
    if expires_in is not None and expires_at is not None:
        raise ValueError("give expires_in or expires_at, not both")
    saved = _saved_options(options)
    return Plan(
        name=name,
        queue=check_queue(options.get("queue", DEFAULT_QUEUE)),
        options=pack_options(saved),
        priority=saved.priority,
        run_at=None if run_at is None else to_timestamp(run_at, "run_at"),
        delay=0.0 if delay is None else to_seconds(delay, "delay"),
        expires_at=None if expires_at is None else to_timestamp(expires_at, "expires_at"),
        expires_in=None if expires_in is None else to_seconds(expires_in, "expires_in"),
        unique_slot=unique_slot(name, saved.unique_key),
        unique_waiting=saved.unique_while == "waiting",
    )


def _saved_options(options: PushOptions) -> SavedOptions:
    retry = options.get("retry")
    if retry is not None and not isinstance(retry, Retry):
        raise TypeError("retry must be a Retry, such as Retry(max_attempts=3)")
    timeout = options.get("timeout", UNSET)
    if timeout is not None and timeout is not UNSET:
        timeout = to_seconds(timeout, "timeout", positive=True)
    metadata = dict(options.get("metadata") or ())
    if not all(type(text) is str for item in metadata.items() for text in item):
        raise TypeError("metadata must map strings to strings")
    key = options.get("unique_key")
    if key is not None and type(key) is not str:
        raise TypeError(f"unique_key must be a string, not {type(key).__name__}")
    unique_while = options.get("unique_while", "unfinished")
    if unique_while not in ("unfinished", "waiting"):
        raise ValueError(f"unique_while must be 'unfinished' or 'waiting', not {unique_while!r}")
    return SavedOptions(
        retry=None if retry is None else pack_retry(retry),
        timeout=timeout,
        priority=check_count(options.get("priority", 0), "priority", least=1 - 2**31),
        metadata=metadata,
        unique_key=key,
        unique_while=unique_while,
    )
