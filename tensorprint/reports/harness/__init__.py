"""The records and reports of running users' code: kernels, models and recordings."""
