"""What may hold data, and was not compared, is no pass."""

import dataclasses
import functools
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorprint as tp


def folders(**files):
    """Two folders with an equal tensor, and these files, whose `#` is 1 on one side and 2 on the other."""
    for side in "12":
        Path(side).mkdir()
        np.save(f"{side}/x.npy", np.ones(3))
        for name, content in files.items():
            Path(side, name).write_text(content.replace("#", side))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("out.mat", "#"),
        ("out.pkl", "#"),
        ("out.png", "#"),
        ("out", "#"),
        ("train.log", "loss is 0.#, rising\nrate is 0.5, flat\n" * 10),
        ("out.json", '{"logits": [0.5, 0.25, #], "loss": [1, 2]}'),
        ("run.log", "first\n1 2 #\nand then\n3 4\nthe end"),
    ],
)
def test_a_file_that_may_hold_data_is_trouble_until_it_is_ignored(cli, name, content):
    folders(**{name: content})
    status, out, error = cli("diff", "1", "2")
    assert status == 2 and out.count("Incomplete:") == 1 and name in error
    assert cli("diff", "1", "2", "--quiet")[0] == 2
    assert json.loads(cli("diff", "1", "2", "--json")[1])["ok"] is False
    assert cli("diff", "1", "2", "--ignore", name)[0] == 0
    sides = tp.load("1"), tp.load("2")
    assert not tp.compare(*sides).ok and not tp.compare(*sides, pair_by="value").ok
    with pytest.raises(tp.MismatchError, match=f"ignore='{name}'"):
        tp.assert_close(*sides)
    assert tp.compare(*sides, ignore=name).not_compared == {name: "ignored"}
    tp.assert_equal(*sides, ignore=[name])
    assert cli("diff", "1", "2", "--trace")[0] == 2


def test_the_documents_of_a_model_do_no_harm(cli):
    files = {
        "config.json": '{"mean": [0.4, 0.5, #]}',
        "vocab.txt": "1\n2\n3\n#\n",
        "merges.txt": "1 2\n3 #\n",
        "tokenizer.model": "\0#",
        "README.md": "1 2 3 #",
        "LICENSE": "#",
        ".gitattributes": "#",
        "metrics.json": '{"step": #, "name": "run"}',
        "notes.txt": "Trained for # days, on 2024-01-02, with care.",
    }
    folders(**files)
    assert cli("diff", "1", "2")[0] == 0


def test_a_hidden_tensor_file_is_compared(cli):
    folders()
    for side in "12":
        np.save(f"{side}/.y.npy", [int(side)])
    assert cli("diff", "1", "2")[0] == 1


def test_bytes_after_a_tensor_are_trouble(cli):
    np.save("a.npy", np.ones(2))
    Path("b.npy").write_bytes(Path("a.npy").read_bytes() + b"more")
    for flags in ((), ("--quiet",), ("--list",)):
        assert cli("diff", "a.npy", "b.npy", *flags)[0] == 2
    assert str(tp.compare(tp.load("b.npy"), np.ones(2))).startswith("Incomplete:")
    assert cli("diff", "a.npy", "b.npy", "--ignore", "the last*")[0] == 0


def test_a_foreign_member_of_an_npz_is_trouble(cli):
    np.savez("a.npz", x=np.ones(2))
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("y.bin", "data")
    assert cli("diff", "a.npz", "a.npz")[0] == 2


def test_ignore_leaves_out_tensors_and_branches_but_never_passes_nothing(cli):
    actual = {"w": np.ones(2), "optimizer": {"step": 1}, "ours": np.ones(1)}
    expected = {"w": np.ones(2), "optimizer": {"step": 2}, "theirs": np.ones(1)}
    assert tp.compare(actual, expected, ignore=["optimizer.*", "ours", "theirs"]).ok
    assert not tp.compare(actual, expected, ignore=["optimizer", "ours"]).ok
    assert not tp.compare(actual, expected, ignore="*").ok
    with pytest.raises(TypeError, match="ignore=3"):
        tp.compare(actual, expected, ignore=3)
    np.savez("a.npz", x=np.ones(2), y=np.ones(2))
    np.savez("b.npz", x=np.ones(2), y=np.zeros(2))
    assert [cli("diff", "a.npz", "b.npz", "--ignore", each)[0] for each in "yz*"] == [0, 1, 2]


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


@dataclasses.dataclass
class Output:
    logits: np.ndarray

    @functools.cached_property
    def doubled(self):
        return 2 * self.logits


class Record(dict):
    pass


class Row(list):
    pass


@pytest.mark.parametrize("make", [Output, lambda x: Record(logits=x), lambda x: Row([x, x[:1]])])
def test_a_tensor_that_is_set_on_a_container_is_compared(make):
    actual, expected = make(np.ones(3)), make(np.ones(3))
    actual.note, expected.note = "ours", "theirs"
    actual.extra, expected.extra = np.ones(2), np.ones(2)
    assert tp.compare(actual, expected).ok
    expected.extra = np.zeros(2)
    assert not tp.compare(actual, expected).leaves["extra"].ok


def test_a_dataclass_may_cache_and_point_back_at_itself():
    actual, expected = Output(np.ones(3)), Output(np.ones(3))
    assert actual.doubled[0] == 2
    actual.family, expected.family = [actual, np.ones(1)], [expected, np.ones(1)]
    actual.cache, expected.cache = {"keys": [np.ones(1)]}, {"keys": [np.ones(1)]}
    assert tp.compare(actual, expected).ok
    expected.cache["keys"][0][0] = 2
    assert not tp.compare(actual, expected).ok


@pytest.mark.parametrize("double", [lambda x: [x, x], lambda x: {"a": x, "b": x}])
@pytest.mark.parametrize("leaf", [np.ones(3), 1.0])
def test_branches_that_multiply_are_refused(leaf, double):
    tree = leaf
    for _ in range(40):
        tree = double(tree)
    for call in (lambda: tp.print_summary(tree), lambda: tp.compare(tree, tree)):
        with pytest.raises(tp.TensorPrintError, match="shared branches"):
            call()


def test_codes_and_scales_in_files_of_their_own_are_joined_or_refused(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((4, 8), np.int8))
    np.save(tmp_path / "w_scale.npy", np.float32(0.5))
    tp.assert_equal(tp.load(tmp_path, dequantize=True), {"w": np.full((4, 8), 0.5, np.float32)})
    (tmp_path / "w_scale.npy").rename(tmp_path / "w.absmax.npy")
    with pytest.raises(tp.TensorPrintError, match="tp.dequantize"):
        tp.load(tmp_path, dequantize=True)["w"]
