"""Pairing tensors by what they hold, where their names do not tell."""
