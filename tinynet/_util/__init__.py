"""Small helpers that know nothing about networks."""
