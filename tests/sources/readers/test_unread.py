import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import write_two_folders

import tensorprint as tp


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
    write_two_folders(**{name: content})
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
    write_two_folders(**files)
    assert cli("diff", "1", "2")[0] == 0


def test_bytes_after_a_tensor_are_trouble(cli):
    np.save("a.npy", np.ones(2))
    Path("b.npy").write_bytes(Path("a.npy").read_bytes() + b"more")
    for flags in ((), ("--quiet",), ("--list",)):
        assert cli("diff", "a.npy", "b.npy", *flags)[0] == 2
    assert str(tp.compare(tp.load("b.npy"), np.ones(2))).startswith("Incomplete:")
    assert cli("diff", "a.npy", "b.npy", "--ignore", "the last*")[0] == 0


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
