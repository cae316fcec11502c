import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import filled_shapes

import tensorprint as tp


@given(filled_shapes, st.data(), st.sampled_from([0, 8192]))
def test_raw_dumps_with_any_strides(tmp_path, shape, data, seek_cost):
    strides = [data.draw(st.integers(-20, 20)) for _ in shape]
    descriptor = tp.TensorDescriptor("int32", shape, strides)
    memory = b"odd" + np.arange(descriptor.space, dtype=np.int32).tobytes()
    (tmp_path / "dump").write_bytes(memory)
    loaded = tp.load(tmp_path / "dump", dtype="I32", shape=shape, strides=strides, offset=3)
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorprint.sources.readers.stored._SEEK_COST", seek_cost)
        assert np.array_equal(loaded[index], descriptor.view(memory, 3)[index])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--dtype and --shape"),
        ({"dtype": "FP32"}, "do not divide"),
        ({"dtype": "FP32", "shape": [4]}, "truncated"),
        ({"dtype": "U8", "shape": [2]}, "check the dtype"),
        ({"dtype": "U8", "offset": 9}, "use 0 to 5"),
        ({"dtype": object, "shape": [1]}, "number type"),
    ],
)
def test_a_raw_dump_that_does_not_fit_is_refused_and_left_alone(tmp_path, options, words):
    (tmp_path / "x.bin").write_bytes(b"12345")
    with pytest.raises(tp.TensorPrintError, match=words):
        tp.load(tmp_path / "x.bin", **options)
    assert (tmp_path / "x.bin").read_bytes() == b"12345"
