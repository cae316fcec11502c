"""What several detectors share: ways to fit a model to the mismatches, and to word it."""
