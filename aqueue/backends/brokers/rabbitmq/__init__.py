"""RabbitMQ: quorum queues, confirmed publishes and no plugin."""

from aqueue.backends.brokers.rabbitmq.backend import RabbitBackend

__all__ = ["RabbitBackend"]
