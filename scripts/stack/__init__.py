"""Starts private, real servers on loopback for the demo, the tests, the chaos run and the benchmarks."""
