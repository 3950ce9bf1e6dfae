"""One database's pipeline: fetch, order, publish, record and archive. Start at pipeline.py."""
