"""The process around the pipelines: signals, heartbeat, maintenance and health."""
