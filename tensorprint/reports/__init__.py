"""Results as words and pictures."""
