"""One file for each cause. A detector takes the `Evidence` and returns an `Answer`."""
