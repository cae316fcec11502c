"""The public functions and classes. They resolve options once and wire the layers together."""
