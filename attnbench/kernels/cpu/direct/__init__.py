"""Calls with no plan made beforehand: each job plans its own few windows, for a band or an array of booleans."""
