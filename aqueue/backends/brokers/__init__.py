"""RabbitMQ and SQS, over one layer that turns a broker's messages into jobs."""
