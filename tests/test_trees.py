import collections
import dataclasses

import numpy as np
import pytest

import tensorprint as tp
from tensorprint import trees

X = np.ones(2)
BlockDiff = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    logits: np.ndarray
    cache: tuple


def test_paths_read_as_users_write_them():
    tree = {"out": Output(X, (BlockDiff(X, X),)), 3: [[1, 2], [3, 4]]}
    paths = ["out.logits", "out.cache[0].left", "out.cache[0].right", "[3]"]
    assert list(tp.compare(tree, tree).leaves) == paths


def test_paths_that_read_the_same_hide_nothing():
    comparison = tp.compare({"a.b": X, "a": {"b": X}}, {"a.b": -X, "a": {"b": X}})
    assert [leaf.ok for leaf in comparison.leaves.values()] == [False, True]


def test_a_leaf_against_a_branch_differs():
    assert not tp.compare(X, {"x": X}).ok
    assert not tp.compare({"x": X}, {"x": {}}).ok
    assert not tp.compare({"x": {}}, {}).ok


def test_a_tree_that_holds_itself_is_refused():
    tree = {}
    tree["self"] = tree
    with pytest.raises(tp.TensorPrintError, match="contain itself"):
        tp.compare(tree, tree)


def test_natural_order():
    names = ["a", "layer2.b", "layer2.w", "layer010", "layer11", "layer" + "9" * 5000]
    assert sorted(set(names), key=trees.natural_key) == names
