import sys

import gguf
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from file_support import NUMBERS, assert_refused, write_gguf
from onnx import numpy_helper

import tensorprint as tp

pytestmark = pytest.mark.framework


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [("gguf", "gguf", "gguf"), ("h5", "h5py", "hdf5"), ("pt", "torch", "torch")],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"x.{suffix}").touch()
    assert_refused(rf"tensorprint\[{extra}\]", tmp_path / f"x.{suffix}")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "z.npz", "x.safetensors", "x.gguf", "x.pb"])
def test_damaged_files_are_read_or_refused_and_nothing_else(tmp_path, name, rng):
    np.save(tmp_path / "x.npy", NUMBERS[:2, :4])
    np.savez(tmp_path / "x.npz", x=NUMBERS[:2, :4])
    np.savez_compressed(tmp_path / "z.npz", x=NUMBERS)
    safetensors.torch.save_file(
        {"a": torch.ones(2), "b": torch.ones(1, 3)}, tmp_path / "x.safetensors"
    )
    write_gguf(tmp_path / "x.gguf", [gguf.GGMLQuantizationType.Q4_0])
    onnx.save_tensor(numpy_helper.from_array(NUMBERS[:1, :2]), tmp_path / "x.pb")
    path, refusals = tmp_path / name, 0
    intact = path.read_bytes()
    for trial in range(400):
        damaged = bytearray(intact[: rng.integers(1, len(intact))] if trial % 8 == 0 else intact)
        for spot in rng.integers(0, min(len(damaged), 320), rng.integers(1, 4)):
            damaged[spot] = rng.choice([0, 255, rng.integers(256), rng.integers(48, 58)])
        path.write_bytes(damaged)
        try:
            loaded = tp.load(path)
            for tensor in loaded.values() if hasattr(loaded, "values") else [loaded]:
                assert "failed" not in tp.format_tensor(tensor) + tp.format_summary(tensor)
        except tp.TensorPrintError as error:
            assert name in str(error)
            refusals += 1
    assert refusals > 100
