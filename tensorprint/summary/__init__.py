"""Statistics of a whole tensor, as per-block results that merge."""
