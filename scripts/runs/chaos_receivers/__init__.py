"""A seeded run of workers, inboxes and faults on real servers, and a check of their effects."""
