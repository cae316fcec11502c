"""Phrases that the sentences of several causes share."""

from tensorprint.diagnosis.fitting.words import subscript

__all__ = ["subscript"]
