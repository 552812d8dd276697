"""Workloads that are a chain of layers: described once in `spec`, and built from that for each framework."""
