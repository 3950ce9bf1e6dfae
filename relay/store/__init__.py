"""PostgreSQL: connections, the schema, and every query as a typed call."""
