"""A seeded run of writers, relays and faults on real servers, and a check of what reached Kafka."""
