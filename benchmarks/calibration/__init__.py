"""Measuring a machine, and fitting the constants of a back end's cost models to it."""
