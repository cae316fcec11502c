import argparse
import hashlib
import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from file_support import NUMBERS, assert_refused
from huggingface_hub import save_torch_state_dict
from safetensors.numpy import save_file
from support import assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework


def save_shards(folder, limit, last=3.0, **options):
    folder.mkdir()
    weights = {f"w{n}": torch.full((100,), value) for n, value in enumerate([0.0, 1.0, 2.0, last])}
    save_torch_state_dict(weights, folder, max_shard_size=limit, **options)
    return folder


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
        assert_refused(words, index)
    index.unlink()
    index.symlink_to(blobs / "index")  # As in a model hub's cache.
    index.write_text(
        json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}), "utf-8-sig"
    )
    assert_reads_like(tp.load(index)["b"], NUMBERS)


def test_a_hub_cache_whose_shards_lie_in_a_shared_store(cli, tmp_path):
    snapshot = tmp_path / "hub/models--me--net/snapshots/abc"
    snapshot.mkdir(parents=True)
    for file in save_shards(tmp_path / "saved", 900).iterdir():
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
    folder, other = (
        save_shards(tmp_path / "a", 500, **options),
        save_shards(tmp_path / "b", 10**6, last=4.0),
    )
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
    folder = save_shards(tmp_path / "run", 10**6)
    torch.save(argparse.Namespace(lr=1), folder / "training_args.bin")
    torch.save(
        {"numpy": np.random.get_state(), "cpu": torch.get_rng_state()}, folder / "rng_state.pth"
    )
    status, out, _ = cli("diff", folder, folder)
    assert status == 0 and "training_args.bin" in out and "rng_state/numpy[1]" in out
    assert cli("diff", folder, folder, "--only", "model/*")[0] == 0


def test_a_shard_that_both_sides_lack_is_trouble(cli):
    for side in "ab":
        Path(side).mkdir()
        save_file({"w": np.ones(2), "v": np.ones(2)}, f"{side}/model-00001-of-00002.safetensors")
    status, _, error = cli("diff", "a", "b")
    assert status == 2 and "model-00002-of-00002" in error
