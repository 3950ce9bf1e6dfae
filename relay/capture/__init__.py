"""Capture from the log: stream, decode, and publish or put into the outbox. Start at reader.py."""
