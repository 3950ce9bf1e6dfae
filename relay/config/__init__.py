"""The relay's configuration."""
