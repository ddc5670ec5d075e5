"""Gold, error, timers and rates: everything that judges a kernel."""
