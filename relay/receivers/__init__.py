"""Workers for pull queues, and the inbox for Kafka topics."""
