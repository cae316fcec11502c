"""One use of each optional library. CI also runs this with the oldest versions that we claim."""

import gguf
import h5py
import jax
import numpy as np
import onnx
import pytest
import zarr

import tensorprint as tp

pytestmark = pytest.mark.framework

VALUES = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)


def test_hdf5(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["group/x"] = VALUES
    tp.assert_equal(tp.load(tmp_path / "x.h5"), {"group/x": VALUES})


def test_zarr(tmp_path):
    group = zarr.open_group(tmp_path / "x.zarr", mode="w")
    group.create_array("x", shape=VALUES.shape, dtype=VALUES.dtype)[:] = VALUES
    tp.assert_equal(tp.load(tmp_path / "x.zarr"), {"x": VALUES})


def test_gguf(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama")
    writer.add_tensor("x", gguf.quantize(VALUES, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tp.assert_close(tp.load(tmp_path / "x.gguf")["x"], VALUES, atol=0.005, rtol=0)


def test_jax():
    tp.assert_equal(jax.numpy.asarray(VALUES), VALUES)
    assert tp.compare(jax.numpy.asarray(VALUES).T, VALUES.T + 1).mismatches == VALUES.size


def test_onnx_and_its_runtime(cli):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[2, 32] x) => (float[2, 32] y)'
        " { squared = Mul(x, x)  y = Sigmoid(squared) }"
    )
    onnx.save(model, "m.onnx")
    status, out, error = cli("run", "m.onnx", "--layers")
    assert status == 0, out + error
