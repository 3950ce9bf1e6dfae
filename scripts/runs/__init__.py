"""What scripts/demo, scripts/chaos and scripts/bench run."""
