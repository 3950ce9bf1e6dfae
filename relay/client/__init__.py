"""Sending from an application's own transaction."""
