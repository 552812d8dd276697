"""Recurrent networks, built in each framework."""
