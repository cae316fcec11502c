from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from support import BF16

import tensorprint as tp
from tensorprint.harness import TensorSpec, run_model

pytestmark = pytest.mark.framework


def onnx_model(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {graph}')


LAYER = onnx_model("""layer (float[batch, 4] x, float[4, 3] w) => (float[batch, 3] y) {
    product = MatMul(x, w)
    y = Tanh(product)
}""")
ADD = """func.func @main(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %0 = stablehlo.add %a, %b : tensor<4x8xf32>
  return %0 : tensor<4x8xf32>
}"""
FEEDS = {"x": np.ones((5, 4), "f4"), "w": np.ones((4, 3), "f4")}


@pytest.mark.parametrize("optimize", [True, False])
def test_onnx(optimize):
    result = run_model(LAYER, optimize=optimize)
    assert (result.ok, result.comparison.size, "batch=2" in str(result)) == (True, 6, True)


@pytest.mark.parametrize(
    "inputs",
    [
        FEEDS,
        list(FEEDS.values()),
        [TensorSpec("w", "FP32", [4, 3]), TensorSpec("x", "FP32", [5, 4])],
    ],
)
def test_given_inputs(inputs):
    assert run_model(LAYER, inputs).comparison.size == 15


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": FEEDS["x"]}, "missing"),
        (FEEDS | {"w": np.ones((4, 3))}, "wrong dtype"),
        (FEEDS | {"x": FEEDS["w"]}, "wrong shape"),
        ([FEEDS["x"]], "takes 2 inputs"),
    ],
)
def test_inputs_are_checked(inputs, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        run_model(LAYER, inputs)


def test_narrow_types_in_onnx():
    cast = onnx_model("""cast (bfloat16[9] x) => (bfloat16[9] y, float8e4m3fn[9] z) {
        wide = Cast<to = 1>(x)
        doubled = Add(wide, wide)
        y = Cast<to = 16>(doubled)
        z = Cast<to = 17>(doubled)
    }""")
    leaves = run_model(cast).comparison.to_dict()["leaves"]
    assert [(each["ok"], each["actual"]["dtype"]) for each in leaves.values()] == [
        (True, "bfloat16"),
        (True, "float8_e4m3fn"),
    ]


def test_the_preprocessor_edits_a_copy_for_the_reference_alone():
    def swap(model):
        model.graph.node[1].op_type = "Neg"

    assert not run_model(LAYER, reference_preprocessor=swap).ok
    assert LAYER.graph.node[1].op_type == "Tanh"
    assert not run_model(
        ADD, reference_preprocessor=lambda text: text.replace("add", "subtract")
    ).ok


@pytest.mark.parametrize(
    ("model", "edit"),
    [
        (LAYER, lambda model: model.graph.input.reverse()),
        (ADD, lambda text: text.replace("f32", "f64")),
    ],
)
def test_the_preprocessor_may_not_change_the_signature(model, edit):
    with pytest.raises(tp.TensorPrintError, match="signature"):
        run_model(model, reference_preprocessor=edit)


@pytest.mark.parametrize(
    "dtype",
    [
        np.float32,
        np.float64,
        np.float16,
        BF16,
        ml_dtypes.float8_e4m3fn,
        np.complex64,
        np.int8,
        np.uint32,
        np.int64,
        bool,
    ],
)
def test_stablehlo_as_jax_writes_it(dtype):
    def function(x, y):
        return (x * y).T, jnp.flip(x)[0, 0], x == y

    with jax.enable_x64(True):
        text = jax.jit(function).lower(*[jax.ShapeDtypeStruct((3, 5), dtype)] * 2).as_text()
    result = run_model(text)
    result.assert_ok()
    assert result.comparison.to_dict()["leaves"]["result0"]["expected"] == {
        "dtype": np.dtype(dtype).name,
        "shape": [5, 3],
    }


def test_xla_without_optimisation_keeps_what_it_would_fold():
    text = jax.jit(lambda x: jnp.log(jnp.exp(x))).lower(np.ones(4, "f4")).as_text()
    large = [np.full(4, 1000, "f4")]  # exp overflows, unless XLA drops both steps.
    assert not run_model(text, large).ok
    assert run_model(text, large, optimize=False).ok


def test_the_command(cli):
    onnx.save(LAYER, "layer.onnx")
    Path("add.mlir").write_text(ADD.replace("\n", "\r\n"), "utf-8-sig")
    np.savez("feeds.npz", **FEEDS)
    for words in (
        "add.mlir --no-optimize",
        "layer.onnx --dim batch=7 --layers",
        "layer.onnx --inputs feeds.npz",
    ):
        status, out, _ = cli("run", *words.split())
        assert (status, out[:6]) == (0, "Passed")


def test_layers_names_the_first_node_that_diverges(cli):
    # The two have different approximations of erf.
    onnx.save(
        onnx_model("""drift (float[64] x) => (float[64] y) {
            [first] negated = Neg(x)
            [culprit] waves = Erf(negated)
            [last] y = Neg(waves)
        }"""),
        "drift.onnx",
    )
    status, out, _ = cli("run", "drift.onnx", "--layers", "--bitwise")
    assert status == 1
    assert "The first to diverge is node 2 of 3, Erf culprit" in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.onnx", "no such model file"),
        ("junk.onnx", "ONNX model"),
        ("junk.mlir", "not valid StableHLO"),
        ("empty.onnx", "no graph"),
        ("add.mlir --layers", "ONNX models only"),
        ("layer.onnx --dim bacth=2", "did you mean 'batch'"),
        ("layer.onnx --dim batch", "batch=2"),
    ],
)
def test_trouble(cli, words, cause):
    onnx.save(LAYER, "layer.onnx")
    for name, text in {
        "junk.onnx": "junk",
        "junk.mlir": "junk",
        "empty.onnx": "",
        "add.mlir": ADD,
    }.items():
        Path(name).write_text(text)
    status, _, err = cli("run", *words.split())
    assert (status, err.count("\n"), cause in err) == (2, 1, True)


def test_a_side_that_cannot_run_the_model_is_named(cli):
    onnx.save(onnx_model("odd (float[2] x) => (float[2] y) { y = NoSuchOp(x) }"), "odd.onnx")
    status, _, err = cli("run", "odd.onnx")
    assert (status, "ONNX Runtime raised" in err) == (2, True)


def test_operations_that_jax_writes_as_chlo():
    def function(x):
        return jax.nn.gelu(x, approximate=False), jax.lax.top_k(x, 2)

    run_model(jax.jit(function).lower(np.ones((8, 16), "f4")).as_text()).assert_ok()


def test_an_operation_that_aborts_the_interpreter_is_reported():
    text = jax.jit(jnp.linalg.inv).lower(np.eye(3, dtype="f4")).as_text()
    assert "StableHLO's interpreter raised RuntimeError" in str(run_model(text))


def test_layers_with_a_packed_intermediate(cli):
    model = onnx_model("""quantize (float[7] x) => (float[7] y) <float scale = {0.03}> {
        q = QuantizeLinear<output_dtype = 22>(x, scale)
        y = DequantizeLinear(q, scale)
    }""")
    onnx.save(model, "int4.onnx")
    status, out, _ = cli("run", "int4.onnx", "--layers")
    assert (status, "2 tensors compared" in out) == (0, True)


def test_an_input_of_any_rank():
    model = onnx_model("any (float[] x) => (float[] y) { y = Relu(x) }")
    assert run_model(model, [FEEDS["x"]]).comparison.size == 20
    with pytest.raises(tp.TensorPrintError, match="no shape for 'x'"):
        run_model(model)


def test_layers_fails_where_the_outputs_differ_in_structure(cli):
    model = onnx_model("""optional (float[4] x) => (float[4] y) {
        s = Optional(x)
        y = OptionalGetElement(s)
    }""")
    onnx.save(model, "optional.onnx")
    assert cli("run", "optional.onnx", "--layers")[0] == cli("run", "optional.onnx")[0]
