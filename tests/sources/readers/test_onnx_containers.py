import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensorprint as tp

pytestmark = pytest.mark.framework

A, B = np.float32([1, 2]), np.float32([3, 4, 5])


def write_message(path, value):
    with open(path, "wb") as file:
        file.write(value.SerializeToString())
    return path


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("name", ["out", None])
@pytest.mark.parametrize(
    ("write", "value", "wanted"),
    [
        (numpy_helper.from_list, [A, B], {"0": A, "1": B}),
        (numpy_helper.from_list, [[A], [B, A]], {"0.0": A, "1.0": B, "1.1": A}),
        (numpy_helper.from_list, [[A], []], {"0.0": A, "1.(empty)": np.zeros(0, bool)}),
        (numpy_helper.from_optional, A, {"0": A}),
        (numpy_helper.from_optional, [A, B], {"0.0": A, "0.1": B}),
        (numpy_helper.from_optional, None, {"(empty)": np.zeros(0, bool)}),
        (numpy_helper.from_dict, {np.int64(7): A, np.int64(9): B}, {"7": A, "9": B}),
    ],
)
def test_the_containers_of_onnx_are_trees(write, value, wanted, name):
    tp.assert_equal(tp.load(write_message("x.pb", write(value, name))), wanted)


def test_sequences_differ_in_values_and_in_length(cli):
    paths = [
        write_message(f"{n}.pb", numpy_helper.from_list(each, "s"))
        for n, each in enumerate(([], [A], [A, A], [A, A + 1]))
    ]
    for left in paths:
        assert [cli("diff", left, right)[0] for right in paths] == [int(left != p) for p in paths]


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("dtype", ["f4", "u1", "i1", "u2", "i2", "i4", "i8"])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3)])
def test_no_tensor_is_taken_for_a_container(dtype, shape):
    values = np.zeros(shape, dtype)
    raw = numpy_helper.from_array(values)
    for tensor in (raw, helper.make_tensor("", raw.data_type, shape, values.ravel())):
        tensor.ClearField("name")
        tp.assert_equal(tp.load(write_message("x.pb", tensor)), values)
