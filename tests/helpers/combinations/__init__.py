"""A seeded sweep that uses many features at once through the public API, and compares each result with an oracle."""
