"""OLD NAME"""

from tensorprint.reduce.results import Norms

__all__ = ["Norms"]
