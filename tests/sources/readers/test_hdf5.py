import h5py
import numpy as np
import pytest
from file_support import NUMBERS, assert_refused
from support import BF16, assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework


def test_hdf5(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["group/x"], file["narrow"] = NUMBERS, NUMBERS.astype(BF16)
        file["link"] = h5py.ExternalLink("../other.h5", "x")
        file.create_dataset("outside", (1,), "u1", external=[("../secret", 0, 1)])
    assert_reads_like(tp.load(tmp_path / "x.h5")["group/x"], NUMBERS)
    assert_reads_like(tp.load(tmp_path / "x.h5", dtype="bfloat16")["narrow"], NUMBERS)
    for name in ("link", "outside"):
        assert_refused("outside this file", tmp_path / "x.h5", name)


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


def test_an_hdf5_dataset_of_arrays(tmp_path):
    values = np.arange(24, dtype="f4").reshape(2, 12)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (2,), np.dtype(("f4", (12,))))[...] = values
    assert_reads_like(tp.load(tmp_path / "x.h5")["x"], values)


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


def test_hdf5_links_to_groups_and_attributes_with_data(cli):
    for name in "ab":
        with h5py.File(f"{name}.h5", "w") as file:
            file["a/x"], file["b/x"] = np.ones(2), np.zeros(2)
            file["best"] = h5py.SoftLink(f"/{name}")
            file["a"].attrs.update(note=name, scales=np.float32([1, ord(name)]))
    assert cli("diff", "a.h5", "b.h5", "--ignore", "*@scales")[0] == 2
    assert cli("diff", "a.h5", "b.h5", "--ignore", "best")[0] == 1
    assert cli("diff", "a.h5", "b.h5", "--ignore", "best", "--ignore", "*@scales")[0] == 0
