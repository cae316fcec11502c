import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import filled_shapes, shapes

from tensorprint import nditer
from tensorprint.nditer import Shown


@pytest.mark.parametrize(
    ("length", "limit", "positions"),
    [
        (9, 4, [0, 1, 7, 8]),
        (9, 3, [0, 1, 8]),
        (9, 1, [0]),
        (3, 3, [0, 1, 2]),
        (2, None, [0, 1]),
        (0, 5, []),
    ],
)
def test_edges(length, limit, positions):
    shown = Shown.edges(length, limit)
    assert [shown.position(nth) for nth in range(shown.size)] == positions
    assert shown.skipped == length - len(positions)


@pytest.mark.parametrize(("centre", "start"), [(0, 0), (50, 48), (99, 95)])
def test_around_moves_inwards_at_an_edge(centre, start):
    assert Shown.around(100, 5, centre).head == range(start, start + 5)


@given(filled_shapes, st.data())
def test_boxes_hold_exactly_the_run_in_order(shape, data):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, numbers.size))
    run = range(start, data.draw(st.integers(start, numbers.size)))
    boxes = list(nditer.split_range(shape, run))
    assert [n for box in boxes for n in np.ravel(numbers[box])] == list(run)
    assert len(boxes) <= 2 * len(shape) + 1


@given(shapes, st.integers(1, 50), st.data())
def test_blocks_cover_each_element_once_within_the_limit(shape, limit, data):
    orders = [data.draw(st.permutations(range(len(shape)))) for _ in range(2)]
    visits = np.zeros(shape, int)
    for region in nditer.blocks(shape, nditer.block_shape(shape, limit, orders), orders[0]):
        visits[region] += 1
        assert math.prod(nditer.region_shape(region)) <= limit
    assert (visits == 1).all()


@given(filled_shapes, st.integers(1, 50))
def test_row_major_blocks_keep_the_order(shape, limit):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    seen = [
        n for region in nditer.row_major_blocks(shape, limit) for n in np.ravel(numbers[region])
    ]
    assert seen == list(range(numbers.size))


def test_blocks_follow_memory_order_and_chunks():
    assert nditer.block_shape((100, 100), 200, [nditer.memory_order((1, 100))]) == (100, 2)
    assert nditer.block_shape((100, 100), 256, [(0, 1), (1, 0)]) == (16, 16)
    assert nditer.block_shape((100, 100), 250, unit=(10, 10)) == (10, 20)


def test_unravel_beyond_numpys_limits():
    assert nditer.unravel(2**64 - 2, (2,) * 64) == (1,) * 63 + (0,)
