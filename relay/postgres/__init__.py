"""Connections, migrations and the named queries."""
