"""OLD NAME"""

from tensorprint.reduce.block_diff import BlockDiff, as_floats

__all__ = ["BlockDiff", "as_floats"]
