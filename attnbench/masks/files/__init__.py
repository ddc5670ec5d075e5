"""Mask files: reading, writing and downloading."""
