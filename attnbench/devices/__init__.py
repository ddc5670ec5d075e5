"""Where tensors live and how a call is timed there."""
