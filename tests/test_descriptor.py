import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, NARROW_FLOATS, NARROW_INTS, filled_shapes

import tensorprint as tp
from tensorprint import TensorDescriptor


def test_text():
    assert tp.format_descriptor("test", TensorDescriptor("I32", [10, 11, 12])).split("\n") == [
        'Descriptor "test":',
        "  data type: I32",
        "  size:      1'320 elements",
        "  space:     1'320 elements (5'280 bytes)",
        "  lengths:   [10, 11, 12]",
        "  strides:   [132, 12, 1]",
        "  packed:    yes",
    ]


def test_size_and_space():
    descriptor = TensorDescriptor("FP32", [305, 130, 924], [1001000, 1, 1000])
    assert (descriptor.size, descriptor.space) == (36_636_600, 305_227_130)
    assert TensorDescriptor("FP32", [3, 0]).space == 0
    assert TensorDescriptor.packed_left("U8", [2, 3, 4]).strides == (1, 2, 6)


@pytest.mark.parametrize(
    ("lengths", "strides", "packed"),
    [
        ([461, 345, 5, 93], [160425, 5, 1, 1725], True),
        ([10, 11, 12], [1, 100, 1100], False),
        ([30, 20, 10], [1, 1, 1], False),
        ([3, 1, 2], [-2, 99, 1], True),
        ([2, 2, 2], [0, 1, 6], False),
    ],
)
def test_packed(lengths, strides, packed):
    assert TensorDescriptor("BF16", lengths, strides).packed is packed


@given(filled_shapes, st.data())
def test_view_puts_each_element_at_its_offset(shape, data):
    strides = [data.draw(st.integers(-9, 9)) for _ in shape]
    descriptor = TensorDescriptor("int32", shape, strides)
    view = descriptor.view(b"xyz" + np.arange(descriptor.space, dtype=np.int32).tobytes(), offset=3)
    assert all(view[index] == descriptor.offset(index) for index in np.ndindex(shape))
    assert (view.min(), view.max()) == (0, descriptor.space - 1)


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, *NARROW_INTS, bool, np.complex64, np.longdouble])
def test_both_names_of_a_type_are_accepted(dtype):
    short = tp.format_descriptor(np.zeros(1, dtype)).split("\n")[1].split()[-1]
    assert (
        TensorDescriptor(short, [1]).dtype
        == TensorDescriptor(np.dtype(dtype).name, [1]).dtype
        == dtype
    )


def test_a_narrow_array_serves_as_a_buffer():
    assert TensorDescriptor("U16", [1]).view(np.ones(1, BF16))[0] == 0x3F80


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: TensorDescriptor("FP32", [2, 3]).view(bytes(23)), "23 bytes.*need 24"),
        (lambda: TensorDescriptor("U8", [2]).view(bytes(2), offset=1), "offset 1"),
        (lambda: TensorDescriptor("U8", [2]).view(bytes(9), offset=-1), "negative"),
        (lambda: TensorDescriptor(object, [1]).view(bytes(8)), "objects"),
        (lambda: TensorDescriptor("U8", [2]).view(np.zeros(8, "u1")[::2]), "gaps"),
        (lambda: TensorDescriptor("bfloat61", [2]), "did you mean 'bfloat16'"),
        (lambda: TensorDescriptor("U8", [2, 3], [1]), "one for each axis"),
        (lambda: TensorDescriptor("U8", [-2]), "negative"),
        (lambda: TensorDescriptor("U8", [2]).offset([2]), "use -2 to 1"),
        (lambda: TensorDescriptor.of(np.zeros(2, "i4,u1")["f0"]), "not whole"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        call()
