"""Measurements beside the main tables: large images, scaling, fixed costs and everything that is no step."""
