"""Each index map gives what the NumPy operation that it stands for does to `arange`."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tensorprint.diagnosis.explanations.moves import Transpose
from tensorprint.diagnosis.fitting import index_maps


@given(array_shapes(max_dims=4, max_side=5), st.data())
def test_strided_maps_match_numpy_alone_and_together(shape, data):
    axes = range(len(shape))
    order = tuple(data.draw(st.permutations(axes)))
    flipped = data.draw(st.sets(st.sampled_from(axes)))
    steps = {axis: data.draw(st.integers(1 - shape[axis], shape[axis] - 1)) for axis in axes}
    positions = np.arange(np.prod(shape))
    tensor = positions.reshape(shape)
    shifted = np.full(shape, index_maps.NO_ORIGIN)
    for index in np.ndindex(shape):
        origin = tuple(index[axis] - steps[axis] for axis in axes)
        if all(0 <= origin[axis] < shape[axis] for axis in axes):
            shifted[index] = tensor[origin]
    cases = [
        (index_maps.map_transpose(Transpose(shape, order)), tensor.transpose(order)),
        (index_maps.map_flip(shape, flipped), np.flip(tensor, tuple(flipped))),
        (
            index_maps.map_shift(shape, steps, wraps=True),
            np.roll(tensor, list(steps.values()), list(steps)),
        ),
        (index_maps.map_shift(shape, steps, wraps=False), shifted),
    ]
    wanted = [moved.ravel().tolist() for _, moved in cases]
    maps = [index_map for index_map, _ in cases]
    assert [index_map(positions).tolist() for index_map in maps] == wanted
    if positions.size > 1:
        assert index_maps.apply_maps(maps, positions).tolist() == wanted
