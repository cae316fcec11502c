"""The reports of running users' code: kernels, models and recordings."""
