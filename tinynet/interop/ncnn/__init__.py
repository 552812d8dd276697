"""Importing and exporting ncnn models."""
