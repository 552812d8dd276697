"""Workloads that are several chains joined by a loss: written once, and built in each framework."""
