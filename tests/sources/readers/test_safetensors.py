import json
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from file_support import NUMBERS, assert_refused
from safetensors.torch import save_model
from support import assert_reads_like
from torch import nn

import tensorprint as tp

pytestmark = pytest.mark.framework


def write_safetensors(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_safetensors_in_every_dtype_that_torch_writes(tmp_path):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz"
    tensors = {name: torch.tensor(NUMBERS).to(getattr(torch, name)) for name in names.split()}
    tensors["fp4"] = torch.arange(42, dtype=torch.uint8).view(6, 7).view(torch.float4_e2m1fn_x2)
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 2)}
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors", {"format": "pt"})
    loaded = tp.load(tmp_path / "m.safetensors")
    assert set(loaded) == set(tensors)
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tp.TensorDescriptor.of(tensor).dtype
        assert_reads_like(tensor, np.asarray(loaded[name]))
        assert_reads_like(loaded[name], np.asarray(loaded[name]))


def test_packed_rows_that_begin_inside_a_byte(tmp_path):
    codes = np.arange(60, dtype=np.uint8).reshape(12, 5)
    stream = sum(int(code) << (6 * n) for n, code in enumerate(codes.flat)).to_bytes(45, "little")
    header = {"x": {"dtype": "F6_E2M3", "shape": [12, 5], "data_offsets": [0, 45]}}
    path = write_safetensors(tmp_path / "m.safetensors", header, stream)
    assert_reads_like(tp.load(path)["x"], codes.view(ml_dtypes.float6_e2m3fn))


@pytest.mark.parametrize(
    ("shape", "offsets", "size", "words"),
    [
        ([2], [0, 8], 7, "truncated"),
        ([2], [0, 8], 9, "after its last"),
        ([3], [0, 8], 8, "takes 12"),
        ([1], [4, 8], 8, "gap"),
        ([-2], [0, 8], 8, "impossible"),
        ([2**40] * 2, [0, 8], 8, "impossible"),
    ],
)
def test_safetensors_that_lie(tmp_path, shape, offsets, size, words):
    header = {"x": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}
    assert_refused(words, write_safetensors(tmp_path / "m.safetensors", header, bytes(size)))


def test_a_repeated_name_is_refused(tmp_path):
    assert_refused("twice", write_safetensors(tmp_path / "m.safetensors", b'{"x":{},"x":{}}', b""))


def test_a_tied_weight_is_there(cli):
    model = nn.ModuleDict({"embed": nn.Embedding(10, 4), "head": nn.Linear(4, 10, bias=False)})
    model.head.weight = model.embed.weight
    save_model(model, "m.safetensors", {"best": "embed.weight"})
    tp.assert_equal(tp.load("m.safetensors"), model.state_dict())
    torch.save(model.state_dict() | {"head.weight": torch.ones(10, 4)}, "untied.pt")
    status, out, _ = cli("diff", "m.safetensors", "untied.pt")
    assert status == 1 and "First difference: head.weight" in out
