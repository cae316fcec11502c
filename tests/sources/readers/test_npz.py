import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorprint as tp


def test_a_compressed_member_reads_in_any_order(tmp_path, rng):
    values = rng.integers(0, 9, (3000, 1000))
    np.savez_compressed(tmp_path / "x.npz", x=values)
    loaded = tp.load(tmp_path / "x.npz")["x"]
    for row in [2999, 0, *rng.integers(0, 3000, 60)]:
        assert np.array_equal(loaded[row], values[row])


def test_a_foreign_member_of_an_npz_is_trouble(cli):
    np.savez("a.npz", x=np.ones(2))
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("y.bin", "data")
    assert cli("diff", "a.npz", "a.npz")[0] == 2


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [2, 1024])
def test_a_whole_pass_over_a_damaged_member_is_refused(cli, rows, order):
    values = np.ones((rows, 2048), np.float32, order)
    np.savez("a.npz", x=values)
    tp.assert_equal(tp.load("a.npz")["x"], np.ascontiguousarray(values))
    data = bytearray(Path("a.npz").read_bytes())
    data[len(data) // 2] ^= 1
    Path("a.npz").write_bytes(data)
    assert cli("ls", "a.npz")[0] == 0
    for words in (("ls", "a.npz", "--stats"), ("diff", "a.npz", "a.npz", "--quiet")):
        status, _, error = cli(*words)
        assert status == 2 and "checksum" in error
    with pytest.raises(tp.TensorPrintError, match="checksum"):
        tp.assert_close(tp.load("a.npz")["x"], np.ascontiguousarray(values), atol=1, rtol=0)


def test_first_follows_the_order_of_the_writer(cli):
    np.savez("layers.npz", **{"b.ffn.down": [np.inf], "b": [np.inf]})
    assert "first in b.ffn.down" in cli("ls", "layers.npz", "--stats")[1]


def test_two_npz_files_end_to_end_are_not_read_as_the_last(tmp_path):
    np.savez(tmp_path / "first.npz", a=np.ones(2))
    np.savez(tmp_path / "last.npz", b=np.ones(2))
    joined = tmp_path / "joined.npz"
    joined.write_bytes((tmp_path / "first.npz").read_bytes() + (tmp_path / "last.npz").read_bytes())
    with pytest.raises(ValueError, match="several zip files end to end"):
        tp.load(joined)
