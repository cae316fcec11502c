import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tensorprint as tp


@given(st.lists(st.integers(1, 4), max_size=4), st.randoms(use_true_random=False))
def test_lazy_views_read_as_numpy_does(shape, random):
    array = np.arange(np.prod(shape, dtype=int), dtype="f4").reshape(shape)
    lazy = tp.dequantize(array, np.float32(1))
    for _ in range(2):
        axes = random.sample(range(array.ndim), array.ndim)
        array, lazy = array.transpose(axes), lazy.transpose(axes)
        first = random.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
        new = random.choice([(first, -1), (1, first, -1, 1), (-1,), array.shape[::-1]])
        array, lazy = array.reshape(new), lazy.reshape(new)
        index = tuple(slice(random.randrange(n), None, random.randint(1, 2)) for n in array.shape)
        assert np.array_equal(lazy[index], array[index]) and np.array_equal(lazy.T, array.T)
