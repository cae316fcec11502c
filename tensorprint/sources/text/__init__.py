"""Tensors that arrive as text. `parsing` finds the one in a text, and hands it to its form."""
