"""Losses, optimizers, and the steps and loops that use them."""
