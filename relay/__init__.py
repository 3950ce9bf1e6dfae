"""A transactional outbox."""
