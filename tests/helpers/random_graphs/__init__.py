"""A seeded tester that trains random graphs of ops on back ends against float64, and names the first wrong node."""
