"""Files as their own libraries write them."""

import argparse
import hashlib
import os

import gguf
import h5py
import numpy as np
import onnx
import pytest
import torch
import zarr
from huggingface_hub import save_torch_state_dict
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

import tensorprint as tp
from tensorprint.harness import run_model

pytestmark = pytest.mark.framework


def saved(folder, limit, last=3.0, **options):
    folder.mkdir()
    weights = {f"w{n}": torch.full((100,), value) for n, value in enumerate([0.0, 1.0, 2.0, last])}
    save_torch_state_dict(weights, folder, max_shard_size=limit, **options)
    return folder


def onnx_model(nodes, inputs, outputs, **initializers):
    inputs, outputs = ([helper.make_tensor_value_info(*v) for v in vs] for vs in (inputs, outputs))
    weights = [numpy_helper.from_array(value, name) for name, value in initializers.items()]
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def test_a_hub_cache_whose_shards_lie_in_a_shared_store(cli, tmp_path):
    snapshot = tmp_path / "hub/models--me--net/snapshots/abc"
    snapshot.mkdir(parents=True)
    for file in saved(tmp_path / "saved", 900).iterdir():
        store = (
            tmp_path
            / "hub"
            / ("blobs" if file.suffix == ".safetensors" else "models--me--net/blobs")
        )
        store.mkdir(exist_ok=True)
        blob = store / hashlib.sha256(file.read_bytes()).hexdigest()
        blob.write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
    assert cli("diff", snapshot, "saved")[0] == 0
    assert list(tp.load(snapshot)) == ["w0", "w1", "w2", "w3"]


@pytest.mark.parametrize(
    "options",
    [{}, {"safe_serialization": False}, {"filename_pattern": "model.fp16{suffix}.safetensors"}],
)
def test_a_shard_an_index_and_a_folder_each_open_the_whole_model(cli, tmp_path, options):
    folder, other = saved(tmp_path / "a", 500, **options), saved(tmp_path / "b", 10**6, last=4.0)
    for path in (folder, *folder.iterdir()):
        assert sorted(tp.load(path)) == ["w0", "w1", "w2", "w3"]
        status, out, _ = cli("diff", path, other)
        assert status == 1 and "1 of 4 tensors differs" in out
    first, second, *_ = sorted(folder.glob("*-of-*"))
    assert "shards of one model" in cli("diff", first, second)[2]
    second.unlink()
    next(folder.glob("*.json")).unlink()
    assert tp.compare(tp.load(first), tp.load(first)).not_compared == {second.name: "missing"}


def test_split_gguf_models_that_differ_in_a_later_shard(cli):
    for name, value in (("a", 1), ("b", 2)):
        writer = gguf.GGUFWriter(f"{name}.gguf", "llama", split_max_tensors=1)
        writer.add_tensor("z", np.ones(4, "f4"))
        writer.add_tensor("y", np.full(4, value, "f4"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    assert list(tp.load("a-00002-of-00002.gguf")) == ["z", "y"]
    status, out, _ = cli("diff", "a-00001-of-00002.gguf", "b-00001-of-00002.gguf")
    assert status == 1 and "not compared: metadata" in out


def test_a_trainer_folder(cli, tmp_path):
    folder = saved(tmp_path / "run", 10**6)
    torch.save(argparse.Namespace(lr=1), folder / "training_args.bin")
    torch.save(
        {"numpy": np.random.get_state(), "cpu": torch.get_rng_state()}, folder / "rng_state.pth"
    )
    status, out, _ = cli("diff", folder, folder)
    assert status == 0 and "training_args.bin" in out and "rng_state/numpy[1]" in out
    assert cli("diff", folder, folder, "--only", "model/*")[0] == 0


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_foreign_entries_of_a_checkpoint_are_listed_and_never_run(cli):
    settings = {
        "lr": np.float64(0.1),
        "args": argparse.Namespace(bias=torch.ones(1)),
        "trap": Trap(),
    }
    torch.save({"z": torch.ones(3), "stages": [[1, 2], [3]], **settings}, "a.pt")
    assert list(tp.load("a.pt")) == ["z", "stages[0]", "stages[1]", "lr", "args.bias"]
    result = tp.compare(tp.load("a.pt"), tp.load("a.pt"))
    assert result.ok and list(result.not_compared) == ["args", "trap"]
    assert "Not read: args" in cli("ls", "a.pt")[1]
    assert not os.path.exists("sprung") and not set(
        map(str, torch.serialization.get_safe_globals())
    ) & {"Namespace"}


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_refused_and_never_read_in_part(cli):
    import torch.distributed.checkpoint as dcp

    dcp.save({"p": torch.ones(4), "q": torch.ones(4)}, checkpoint_id="a", no_dist=True)
    status, _, error = cli("diff", "a", "a")
    assert status == 2 and "dcp_to_torch_save" in error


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


def test_every_kind_of_hdf5_dataset(cli):
    for name, word, row in (("a.mat", "café", [4, 5]), ("b.mat", "cafè", [4, 6])):
        with h5py.File(name, "w", userblock_size=512) as file:
            file["x"], file["y"], file["labels"] = np.ones(3), np.ones(3), np.array([word.encode()])
            file["refs"] = np.array([file["xy"[row[1] - 5]].ref], h5py.ref_dtype)
            rows = file.create_dataset("rows", (2,), h5py.vlen_dtype("i4"))
            rows[0], rows[1] = [1, 2, 3], row
            layout = h5py.VirtualLayout((3,), "f8")
            layout[:] = h5py.VirtualSource(file["x"])
            file.create_virtual_dataset("v", layout).attrs["scale"] = 2
    with h5py.File("a.mat"):
        archive = tp.load("a.mat")
        assert archive["v"][:].tolist() == [1, 1, 1] and cli("diff", "a.mat", "a.mat")[0] == 0
    result = tp.compare(archive, tp.load("b.mat"))
    assert [name for name, leaf in result.leaves.items() if not leaf.ok] == [
        "labels",
        "refs",
        "rows",
    ]
    assert "attributes" in result.not_compared
    h5py.File("a.mat", "w").close()  # We hold it neither open nor locked.
    with pytest.raises(tp.TensorPrintError, match="load it again"):
        archive["x"][:]


def test_zipped_zarr_and_crossed_chunks(tmp_path, small_blocks, rng):
    values = rng.normal(size=(40, 50))
    with zarr.storage.ZipStore(tmp_path / "a.zarr.zip", mode="w") as store:
        group = zarr.open_group(store, mode="w")
        group.create_array("rows", data=values, chunks=(1, 50))
        group.create_array("columns", data=values + (values > 2), chunks=(40, 1))
    archive = tp.load(tmp_path / "a.zarr.zip")
    assert (
        tp.compare(archive["rows"], archive["columns"], diagnose=False).mismatches
        == (values > 2).sum()
    )


def test_gpt_oss_against_the_dequantiser_of_transformers(cli):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (2, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 6, 3), dtype=torch.uint8)
    save_file(
        {"proj_blocks": blocks, "proj_scales": scales, "bias": torch.ones(2)}, "q.safetensors"
    )
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tp.assert_equal(tp.load("q.safetensors", dequantize=True)["proj"].transpose(0, 2, 1), wanted)
    save_file({"proj": wanted.transpose(1, 2).contiguous(), "bias": torch.ones(2)}, "f.safetensors")
    assert cli("diff", "q.safetensors", "f.safetensors", "--dequantize")[0] == 0


def test_mxfp4_against_the_dequantiser_of_gguf(rng):
    stored = gguf.quantize(rng.normal(size=(3, 32)).astype("f4"), gguf.GGMLQuantizationType.MXFP4)
    # ggml splits a block in halves.
    codes = np.concatenate([stored[:, 1:] & 15, stored[:, 1:] >> 4], axis=1)
    packed = torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
    tp.assert_equal(
        tp.dequantize(packed, stored[:, :1]),
        gguf.dequantize(stored, gguf.GGMLQuantizationType.MXFP4),
    )


def test_fp8_blocks_against_the_dequantiser_of_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    weight, scales = torch.randn(256, 384).to(torch.float8_e4m3fn), torch.rand(2, 3)
    save_file({"l.weight": weight, "l.weight_scale_inv": scales}, tmp_path / "q.safetensors")
    wanted = Fp8Dequantize(None)._dequantize_one(weight, scales)
    tp.assert_close(
        tp.load(tmp_path / "q.safetensors", dequantize=True),
        {"l.weight": wanted},
        check_dtype=False,
    )


@pytest.mark.parametrize(
    ("values", "second", "factor"),
    [("weight", "weight_scale_2", 4), ("weight_packed", "weight_global_scale", 0.25)],
)
def test_the_second_scale_of_nvfp4_multiplies_or_divides_by_its_name(
    tmp_path, values, second, factor
):
    tensors = {
        values: torch.full((2, 8), 0x72, dtype=torch.uint8),
        "weight_scale": torch.full((2, 1), 2.0).to(torch.float8_e4m3fn),
        second: torch.tensor(4.0),
        "layer": torch.ones(2),
        "layer_scale": torch.ones(2),
    }
    save_file(tensors, tmp_path / "q.safetensors")
    model = tp.load(tmp_path / "q.safetensors", dequantize=True)
    assert sorted(model) == ["layer", "layer_scale", "weight"]
    assert model["weight"][1].tolist() == [2 * factor, 12 * factor] * 8
