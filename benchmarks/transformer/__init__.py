"""A causal transformer on tokens, built in each framework."""
