import dataclasses
import functools

import numpy as np
import pytest

import tensorprint as tp


@dataclasses.dataclass
class Output:
    logits: np.ndarray

    @functools.cached_property
    def doubled(self):
        return 2 * self.logits


class Record(dict):
    pass


class Row(list):
    pass


def test_ignore_leaves_out_tensors_and_branches_but_never_passes_nothing(cli):
    actual = {"w": np.ones(2), "optimizer": {"step": 1}, "ours": np.ones(1)}
    expected = {"w": np.ones(2), "optimizer": {"step": 2}, "theirs": np.ones(1)}
    assert tp.compare(actual, expected, ignore=["optimizer.*", "ours", "theirs"]).ok
    assert not tp.compare(actual, expected, ignore=["optimizer", "ours"]).ok
    assert not tp.compare(actual, expected, ignore="*").ok
    with pytest.raises(TypeError, match="ignore=3"):
        tp.compare(actual, expected, ignore=3)
    np.savez("a.npz", x=np.ones(2), y=np.ones(2))
    np.savez("b.npz", x=np.ones(2), y=np.zeros(2))
    assert [cli("diff", "a.npz", "b.npz", "--ignore", each)[0] for each in "yz*"] == [0, 1, 2]


@pytest.mark.parametrize("make", [Output, lambda x: Record(logits=x), lambda x: Row([x, x[:1]])])
def test_a_tensor_that_is_set_on_a_container_is_compared(make):
    actual, expected = make(np.ones(3)), make(np.ones(3))
    actual.note, expected.note = "ours", "theirs"
    actual.extra, expected.extra = np.ones(2), np.ones(2)
    assert tp.compare(actual, expected).ok
    expected.extra = np.zeros(2)
    assert not tp.compare(actual, expected).leaves["extra"].ok


def test_a_dataclass_may_cache_and_point_back_at_itself():
    actual, expected = Output(np.ones(3)), Output(np.ones(3))
    assert actual.doubled[0] == 2
    actual.family, expected.family = [actual, np.ones(1)], [expected, np.ones(1)]
    actual.cache, expected.cache = {"keys": [np.ones(1)]}, {"keys": [np.ones(1)]}
    assert tp.compare(actual, expected).ok
    expected.cache["keys"][0][0] = 2
    assert not tp.compare(actual, expected).ok


@pytest.mark.parametrize("double", [lambda x: [x, x], lambda x: {"a": x, "b": x}])
@pytest.mark.parametrize("leaf", [np.ones(3), 1.0])
def test_branches_that_multiply_are_refused(leaf, double):
    tree = leaf
    for _ in range(40):
        tree = double(tree)
    for call in (lambda: tp.print_summary(tree), lambda: tp.compare(tree, tree)):
        with pytest.raises(tp.TensorPrintError, match="shared branches"):
            call()
