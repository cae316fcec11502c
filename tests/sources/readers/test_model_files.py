import json
import struct
import sys
import zipfile

import gguf
import h5py
import ml_dtypes
import numcodecs
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import zarr
from onnx import helper, numpy_helper
from support import BF16, assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (2.0 ** (np.arange(13 * 64) % 3)).reshape(13, 64).astype(np.float32)


def refused(words, path, name=None):
    with pytest.raises(tp.TensorPrintError, match=words):
        tp.format_tensor(tp.load(path) if name is None else tp.load(path)[name])


def write_safetensors(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_gguf(path, kinds):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_array("scores", [1.0, 2.0])
    for kind in kinds:
        writer.add_tensor(kind.name, gguf.quantize(NUMBERS, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_of(*initializers):
    return helper.make_model(helper.make_graph([], "g", [], [], initializers))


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
    refused(words, write_safetensors(tmp_path / "m.safetensors", header, bytes(size)))


def test_a_repeated_name_is_refused(tmp_path):
    refused("twice", write_safetensors(tmp_path / "m.safetensors", b'{"x":{},"x":{}}', b""))


def test_shards(tmp_path):
    folder, blobs = tmp_path / "model", tmp_path / "blobs"
    folder.mkdir()
    blobs.mkdir()
    safetensors.torch.save_file({"a": torch.ones(2)}, folder / "1.safetensors")
    safetensors.torch.save_file({"b": torch.tensor(NUMBERS)}, blobs / "hash")
    (folder / "2.safetensors").symlink_to(blobs / "hash")
    index = folder / "model.safetensors.index.json"
    for shard, words in [
        ("../blobs/hash", "outside"),
        (str(blobs / "hash"), "outside"),
        ({}, "name belongs"),
        ("3.safetensors", "no such file"),
        ("1.safetensors", "does not hold"),
    ]:
        index.write_text(json.dumps({"weight_map": {"b": shard}}))
        refused(words, index)
    index.unlink()
    index.symlink_to(blobs / "index")  # As in a model hub's cache.
    index.write_text(
        json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}), "utf-8-sig"
    )
    assert_reads_like(tp.load(index)["b"], NUMBERS)


@pytest.mark.parametrize(("is_zip", "large"), [(True, False), (True, True), (False, False)])
def test_torch_files(tmp_path, is_zip, large, monkeypatch):
    if large:
        monkeypatch.setattr("tensorprint.sources.readers.torch._MIN_LAZY_SIZE", 0)
    weight = torch.tensor(NUMBERS).bfloat16()
    saved = {"first": torch.ones(3), "model": {"w": weight, "view": weight[2:, 1:].T}, "epoch": 3}
    torch.save(saved, tmp_path / "model.bin", _use_new_zipfile_serialization=is_zip)
    loaded = tp.load(tmp_path / "model.bin")
    assert list(loaded) == ["first", "model.w", "model.view", "epoch"]
    assert_reads_like(loaded["model.view"], NUMBERS[2:, 1:].T)
    assert tp.TensorDescriptor.of(loaded["model.view"]).strides == (1, 64)
    assert loaded["model.w"]._source.portable == large


def test_a_torch_file_that_needs_pickle_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": Payload()}, tmp_path / "x.pt")
    refused("needs pickle", tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


def test_gguf(tmp_path):
    kinds = [
        gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "MXFP4")
    ]
    write_gguf(tmp_path / "m.gguf", kinds)
    loaded = tp.load(tmp_path / "m.gguf")
    for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
        assert_reads_like(loaded[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))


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
    refused("not an ONNX tensor", tmp_path / "empty.pb")
    tensor = numpy_helper.from_array(NUMBERS, "w")
    onnx.external_data_helper.set_external_data(tensor, "../secret")
    (tmp_path / "m.onnx").write_bytes(model_of(tensor).SerializeToString())
    refused("outside its folder", tmp_path / "m.onnx")


def test_hdf5(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["group/x"], file["narrow"] = NUMBERS, NUMBERS.astype(BF16)
        file["link"] = h5py.ExternalLink("../other.h5", "x")
        file.create_dataset("outside", (1,), "u1", external=[("../secret", 0, 1)])
    assert_reads_like(tp.load(tmp_path / "x.h5")["group/x"], NUMBERS)
    assert_reads_like(tp.load(tmp_path / "x.h5", dtype="bfloat16")["narrow"], NUMBERS)
    for name in ("link", "outside"):
        refused("outside this file", tmp_path / "x.h5", name)


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(tmp_path, version):
    zarr.open_group(tmp_path / "g", mode="w", zarr_format=version).create_array("a/x", data=NUMBERS)
    assert_reads_like(tp.load(tmp_path / "g")["a/x"], NUMBERS)
    assert_reads_like(tp.load(tmp_path / "g/a/x"), NUMBERS)


def test_zarr_never_unpickles(tmp_path):
    zarr.create_array(tmp_path / "p", data=NUMBERS, zarr_format=2, filters=[numcodecs.Pickle()])
    refused("pickle", tmp_path / "p")


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [("gguf", "gguf", "gguf"), ("h5", "h5py", "hdf5"), ("pt", "torch", "torch")],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"x.{suffix}").touch()
    refused(rf"tensorprint\[{extra}\]", tmp_path / f"x.{suffix}")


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


def test_hdf5_soft_links_are_aliases(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["group/data"] = [1, 2]
        for name, target in {
            "absolute": "/group/data",
            "group/relative": "data",
            "dead": "/no",
        }.items():
            file[name] = h5py.SoftLink(target)
    loaded = {name: each[:].tolist() for name, each in tp.load(tmp_path / "x.h5").items()}
    assert loaded == dict.fromkeys(["absolute", "group/data", "group/relative"], [1, 2])  # noqa: RUF024


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_not_called_damaged(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "traced.pt")
    with pytest.raises(tp.TensorPrintError, match="TorchScript program"):
        tp.load(tmp_path / "traced.pt")


@pytest.mark.parametrize("large", [0, 2**25])
def test_a_checkpoint_zipped_again(large, tmp_path, monkeypatch):
    def rezipped(compression, cut=None):
        with (
            zipfile.ZipFile(tmp_path / "x.pt") as old,
            zipfile.ZipFile(tmp_path / "y.pt", "w", compression) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name)[: cut if name.endswith("data/0") else None])
        return tp.load(tmp_path / "y.pt")

    monkeypatch.setattr("tensorprint.sources.readers.torch._MIN_LAZY_SIZE", large)
    torch.save(
        {"w": torch.ones(1000), "b": torch.arange(9), "depths": [[1], [1, 2]]}, tmp_path / "x.pt"
    )
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        assert np.asarray(rezipped(compression)["w"]).tolist() == [1] * 1000
        assert np.asarray(rezipped(compression)["b"]).tolist() == list(range(9))
    with pytest.raises(tp.TensorPrintError, match="truncated"):
        rezipped(zipfile.ZIP_STORED, 3800)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_large_quantized_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorprint.sources.readers.torch._MIN_LAZY_SIZE", 0)
    torch.save(
        {"q": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)}, tmp_path / "q.pt"
    )
    assert tp.load(tmp_path / "q.pt")["q"][:].tolist() == [1, 1]


def test_an_hdf5_dataset_of_arrays(tmp_path):
    values = np.arange(24, dtype="f4").reshape(2, 12)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (2,), np.dtype(("f4", (12,))))[...] = values
    assert_reads_like(tp.load(tmp_path / "x.h5")["x"], values)
