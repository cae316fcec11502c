"""Verdicts and measurements of two tensors, as data. The words are in `reports`."""
