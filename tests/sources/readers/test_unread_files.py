"""What torch, h5py, ONNX and safetensors files hold besides plain tensors."""

import argparse
import io
import types
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file

import tensorprint as tp

pytestmark = pytest.mark.framework


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
        np.arange(3, dtype=">f4"),
        np.arange(3).astype(ml_dtypes.bfloat16),
        np.array([True, False]),
        np.float32(1.5),
    ],
    ids=str,
)
def test_numpy_in_a_torch_file_is_read(tmp_path, array):
    torch.save({"w": torch.ones(3), "more": array}, tmp_path / "a.pt")
    loaded = tp.load(tmp_path / "a.pt")["more"]
    assert loaded.dtype.name == array.dtype.name
    tp.assert_equal(loaded, array)


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda n: np.full(3, n), 1),
        (lambda n: types.SimpleNamespace(logits=np.full(3, n)), 1),
        (lambda n: argparse.Namespace(logits=[n, 0.5]), 1),
        (lambda n: np.array([n, None]), 2),
        (lambda n: np.array([n], "datetime64[s]"), 2),
        (lambda n: io.BytesIO(bytes([n])), 2),
        (lambda n: argparse.Namespace(lr=n, betas=(0.9, 0.99), folder=Path(str(n))), 0),
    ],
)
def test_an_object_in_a_torch_file_passes_only_if_it_is_settings(cli, make, status):
    for n in (1, 2):
        torch.save({"w": torch.ones(3), "more": make(n)}, f"{n}.pt")
    assert cli("diff", "1.pt", "2.pt")[0] == status
    assert cli("diff", "1.pt", "2.pt", "--ignore", "more*")[0] == 0


def test_a_shard_that_both_sides_lack_is_trouble(cli):
    for side in "ab":
        Path(side).mkdir()
        save_file({"w": np.ones(2), "v": np.ones(2)}, f"{side}/model-00001-of-00002.safetensors")
    status, _, error = cli("diff", "a", "b")
    assert status == 2 and "model-00002-of-00002" in error


def test_hdf5_links_to_groups_and_attributes_with_data(cli):
    for name in "ab":
        with h5py.File(f"{name}.h5", "w") as file:
            file["a/x"], file["b/x"] = np.ones(2), np.zeros(2)
            file["best"] = h5py.SoftLink(f"/{name}")
            file["a"].attrs.update(note=name, scales=np.float32([1, ord(name)]))
    assert cli("diff", "a.h5", "b.h5", "--ignore", "*@scales")[0] == 2
    assert cli("diff", "a.h5", "b.h5", "--ignore", "best")[0] == 1
    assert cli("diff", "a.h5", "b.h5", "--ignore", "best", "--ignore", "*@scales")[0] == 0


@pytest.mark.parametrize("location", ["weights.bin", "model.onnx_data"])
def test_the_external_data_of_an_onnx_model_is_read_through_the_model(cli, location):
    for side, value in (("a", 1), ("b", 1), ("c", 2)):
        Path(side).mkdir()
        weight = onnx.numpy_helper.from_array(np.full(1024, value, np.float32), "w")
        model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
        onnx.save(model, f"{side}/model.onnx", save_as_external_data=True, location=location)
    assert [cli("diff", "a", side)[0] for side in "bc"] == [0, 1]
