"""Calls with no plan made beforehand. Each job plans its own few windows, for a band, booleans or a bias."""
