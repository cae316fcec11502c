import argparse
import os
import zipfile

import numpy as np
import pytest
import torch
from file_support import NUMBERS, assert_refused
from support import assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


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
    assert_refused("needs pickle", tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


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
