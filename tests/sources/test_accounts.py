"""A reader accounts for its whole file, and reads it in linear time."""

import json
import zipfile

import numpy as np
import pytest

import tensorprint as tp
from tensorprint.sources.readers import npz


def test_a_file_that_says_what_it_is_is_never_read_raw(cli):
    np.save("out.npy", np.arange(4, dtype="f4"))
    assert (
        "0.000 1.000 2.000 3.000" in cli("show", "out.npy", "--dtype", "float32", "--shape", "4")[1]
    )
    status, _, error = cli("show", "out.npy", "--dtype", "float32", "--shape", "36")
    assert status == 2 and "says that it is .npy, with shape [4]" in error
    assert tp.load("out.npy", dtype="float32", offset=128)[:].tolist() == [0, 1, 2, 3]


def test_arrays_that_were_appended_are_compared(cli):
    for name, last in (("a.npy", 1), ("b.npy", 2)):
        with open(name, "wb") as file:
            np.save(file, np.zeros(2))
            np.save(file, np.full(2, last))
    status, out, _ = cli("diff", "a.npy", "b.npy")
    assert status == 1 and "First difference: arr_1" in out


def test_what_is_not_read_is_named_in_the_verdict(cli, tmp_path):
    (tmp_path / "run").mkdir()
    np.savez("run/a.npz", x=np.ones(2), y=np.ones(2))
    with zipfile.ZipFile("run/a.npz", "a") as archive:
        archive.writestr("notes.txt", "")
    np.save("run/b.npy", np.ones(2))
    with open("run/b.npy", "ab") as file:
        file.write(b"junk")
    np.save("run/._c.npy", np.ones(2))
    (tmp_path / "run/d.mat").write_text("1,2")
    (tmp_path / "run/e").symlink_to("nowhere")
    unread = {"a/notes.txt", "b/the last 4 bytes", "._c.npy", "d.mat", "e"}
    assert set(json.loads(cli("diff", "run", "run", "--json")[1])["not_compared"]) == unread
    assert set(tp.compare(tp.load("run"), tp.load("run")).not_compared) == unread
    for words, wanted in ((("diff", "run", "run"), 2), (("ls", "run"), 0)):
        status, out, _ = cli(*words)
        assert status == wanted and all(name in " ".join(out.split()) for name in unread)
    assert "not compared: the last 4 bytes" in " ".join(
        cli("diff", "run/b.npy", "run/b.npy")[1].split()
    )
    assert "d.mat" not in cli("diff", "run", "run", "--only", "a/*")[1]


def test_a_damaged_file_stops_only_a_diff_that_could_need_it(cli, tmp_path):
    (tmp_path / "run").mkdir()
    np.savez("run/a.npz", x=np.ones(2), y=np.ones(2))
    (tmp_path / "run/b.npz").write_bytes(b"PK")
    statuses = [cli("diff", "run", "run", "--only", glob)[0] for glob in ("*", "*x", "a/*")]
    assert statuses == [2, 2, 0]


@pytest.mark.parametrize("again", [np.arange(20, dtype="f4"), np.arange(6)])
def test_a_file_that_was_written_again_is_not_read_by_its_old_header(tmp_path, again):
    np.save(tmp_path / "x.npy", np.arange(6.0))
    before = tp.load(tmp_path / "x.npy")
    np.save(tmp_path / "x.npy", again)
    with pytest.raises(tp.TensorPrintError, match="load it again"):
        np.asarray(before)


def test_first_follows_the_order_of_the_writer(cli):
    np.savez("layers.npz", **{"b.ffn.down": [np.inf], "b": [np.inf]})
    assert "first in b.ffn.down" in cli("ls", "layers.npz", "--stats")[1]


def test_crossed_compressed_members_are_inflated_about_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorprint.sources.map_reduce.TASK_SIZE", 2**12)
    monkeypatch.setattr(npz, "_PAGE", 2**12)
    values = np.add.outer(np.arange(512) % 7, np.arange(384) % 5).astype("f4")
    changed = np.asfortranarray(values)
    np.savez_compressed(tmp_path / "x.npz", c=values, f=changed)
    pages, inflate = [], npz._Deflated._inflate_up_to
    monkeypatch.setattr(
        npz._Deflated, "_inflate_up_to", lambda *args: pages.append(1) or inflate(*args)
    )
    archive = tp.load(tmp_path / "x.npz")
    tp.assert_close(archive["c"], archive["f"])
    assert len(pages) < 1.2 * 2 * values.nbytes / 2**12
    values[300, 7] += 1
    assert tp.compare(archive["f"], values, diagnose=False).worst.index == (300, 7)


def test_two_npz_files_end_to_end_are_not_read_as_the_last(tmp_path):
    np.savez(tmp_path / "first.npz", a=np.ones(2))
    np.savez(tmp_path / "last.npz", b=np.ones(2))
    joined = tmp_path / "joined.npz"
    joined.write_bytes((tmp_path / "first.npz").read_bytes() + (tmp_path / "last.npz").read_bytes())
    with pytest.raises(ValueError, match="several zip files end to end"):
        tp.load(joined)
