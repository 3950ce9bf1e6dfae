"""Logs, traces and metrics. No payload, key or secret goes into any of them."""
