"""Masks: the type, its files and its patterns."""
