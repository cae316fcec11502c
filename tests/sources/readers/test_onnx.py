from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from file_support import NUMBERS, assert_refused
from onnx import TensorProto, helper, numpy_helper
from support import BF16, assert_reads_like

import tensorprint as tp
from tensorprint.harness import run_model
from tensorprint.sources.readers.onnx import external_files

pytestmark = pytest.mark.framework


def model_of(*initializers):
    return helper.make_model(helper.make_graph([], "g", [], [], initializers))


def onnx_model(nodes, inputs, outputs, **initializers):
    inputs, outputs = ([helper.make_tensor_value_info(*v) for v in vs] for vs in (inputs, outputs))
    weights = [numpy_helper.from_array(value, name) for name, value in initializers.items()]
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


A, B = np.float32([1, 2]), np.float32([3, 4, 5])


@pytest.mark.parametrize(
    "dtype",
    [
        np.float32,
        BF16,
        ml_dtypes.float8_e5m2,
        ml_dtypes.int4,
        ml_dtypes.float4_e2m1fn,
        np.int64,
        bool,
    ],
)
def test_onnx_raw_listed_and_external(tmp_path, dtype):
    values = NUMBERS[:, :15].astype(dtype)
    raw = numpy_helper.from_array(values, "raw")
    listed = helper.make_tensor("listed", raw.data_type, values.shape, values.ravel())
    onnx.save(model_of(raw, listed), tmp_path / "m.onnx")
    onnx.save(
        model_of(raw),
        tmp_path / "e.onnx",
        save_as_external_data=True,
        location="e.data",
        size_threshold=0,
    )
    onnx.save_tensor(raw, tmp_path / "t.pb")
    for loaded in (
        *tp.load(tmp_path / "m.onnx").values(),
        tp.load(tmp_path / "e.onnx")["raw"],
        tp.load(tmp_path / "t.pb"),
    ):
        assert loaded.dtype == dtype
        assert_reads_like(loaded, values)


def test_onnx_files_that_are_not_what_they_seem(tmp_path):
    (tmp_path / "empty.pb").touch()
    assert_refused("not an ONNX tensor", tmp_path / "empty.pb")
    tensor = numpy_helper.from_array(NUMBERS, "w")
    onnx.external_data_helper.set_external_data(tensor, "../secret")
    (tmp_path / "m.onnx").write_bytes(model_of(tensor).SerializeToString())
    assert_refused("outside its folder", tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "attribute",
    [
        lambda x: {"value": numpy_helper.from_array(np.float32([x]))},
        lambda x: {"value_floats": [x]},
    ],
)
def test_onnx_constants_are_tensors_under_any_suffix(cli, attribute):
    for name, value in (("a.onnx", 0.125), ("b.pb", 8.0)):
        onnx.save(
            onnx_model(
                [helper.make_node("Constant", [], ["y"], **attribute(value))], [], [], w=np.ones(1)
            ),
            name,
        )
    status, out, _ = cli("diff", "a.onnx", "b.pb")
    assert status == 1 and "First difference: y" in out and "the graph" in out


def test_narrow_and_string_inputs_reach_onnx_runtime():
    scaled = helper.make_node("DequantizeLinear", ["x", "s"], ["y"])
    assert run_model(
        onnx_model([scaled], [("x", TensorProto.INT4, [3, 3])], [("y", 1, [3, 3])], s=np.float32(1))
    ).ok
    nodes = [
        helper.make_node("Cast", ["x"], ["y"], to=1),
        helper.make_node("SplitToSequence", ["y"], ["z"]),
    ]
    model = onnx_model(nodes, [("x", TensorProto.BFLOAT16, [3, 3])], [])
    model.graph.output.append(helper.make_tensor_sequence_value_info("z", 1, None))
    assert run_model(model).ok
    echo = onnx_model(
        [helper.make_node("Identity", ["t"], ["z"])], [("t", 8, [2])], [("z", 8, [2])]
    )
    assert run_model(echo, {"t": np.array(["a", "b"])}).ok


@pytest.mark.usefixtures("cli")
def test_a_model_names_its_external_files(tmp_path):
    tensors = [numpy_helper.from_array(A, name) for name in "ab"]
    model = helper.make_model(helper.make_graph([], "g", [], [], tensors))
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert external_files(path) == {tmp_path / "a", tmp_path / "b"}


@pytest.mark.parametrize("location", ["weights.bin", "model.onnx_data"])
def test_the_external_data_of_an_onnx_model_is_read_through_the_model(cli, location):
    for side, value in (("a", 1), ("b", 1), ("c", 2)):
        Path(side).mkdir()
        weight = onnx.numpy_helper.from_array(np.full(1024, value, np.float32), "w")
        model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
        onnx.save(model, f"{side}/model.onnx", save_as_external_data=True, location=location)
    assert [cli("diff", "a", side)[0] for side in "bc"] == [0, 1]
