"""Sweeps: their configs, resuming, and clusters."""
