import argparse
import io
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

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
