import zipfile

import ml_dtypes
import numpy as np
import pytest
from support import BF16

import tensorprint as tp


def test_an_untold_type_is_not_guessed(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones(2, BF16))
    with pytest.raises(tp.TensorPrintError, match="--dtype"):
        tp.load(tmp_path / "x.npz")["x"]


def test_files_as_users_have_them(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.5], ml_dtypes.float8_e5m2))
    with zipfile.ZipFile(tmp_path / "folder.zip", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
        archive.writestr("__MACOSX/._x.npy", b"fork")
    assert list(tp.load(tmp_path / "folder.zip")) == ["x"]
    assert tp.load((tmp_path / "x.npy").rename(tmp_path / "no_suffix"))[0] == 1.5
    (tmp_path / "w.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(tp.TensorPrintError, match="git lfs pull"):
        tp.load(tmp_path / "w.safetensors")
    with pytest.raises(FileNotFoundError):
        tp.load(tmp_path / "absent.npy")


def test_a_file_that_says_what_it_is_is_never_read_raw(cli):
    np.save("out.npy", np.arange(4, dtype="f4"))
    assert (
        "0.000 1.000 2.000 3.000" in cli("show", "out.npy", "--dtype", "float32", "--shape", "4")[1]
    )
    status, _, error = cli("show", "out.npy", "--dtype", "float32", "--shape", "36")
    assert status == 2 and "says that it is .npy, with shape [4]" in error
    assert tp.load("out.npy", dtype="float32", offset=128)[:].tolist() == [0, 1, 2, 3]
