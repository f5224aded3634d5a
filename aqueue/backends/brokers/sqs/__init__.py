"""Amazon SQS standard queues."""

from aqueue.backends.brokers.sqs.backend import SqsBackend

__all__ = ["SqsBackend"]
