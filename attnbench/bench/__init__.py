"""One case end to end, the worker process, sweeps and the cluster."""
