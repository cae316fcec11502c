import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import BF16, without_color

import tensorprint as tp

COMMAND = [sys.executable, "-m", "tensorprint"]
VALUES = np.arange(3 * 100 * 100, dtype=np.float32).reshape(3, 100, 100)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--at", "2, 60:70"], {"at": np.s_[2, 60:70]}),
        (["--at", "-1,...,::-9"], {"at": np.s_[-1, ..., ::-9]}),
        (["--around", "[1, 5, 5]"], {"around": (1, 5, 5)}),
        (["--all", "--row-limit", "2"], {"col_limit": None, "slice_limit": None, "row_limit": 2}),
        (
            ["--float-format", "hex", "--row-field-sep", ","],
            {"float_format": "hex", "row_field_sep": ","},
        ),
        (["--color", "always", "--heatmap"], {"color": True, "heatmap": True}),
    ],
)
def test_flags_are_the_options(cli, flags, options):
    np.save("x.npy", VALUES)
    assert cli("show", "x.npy", *flags) == (
        0,
        tp.format_tensor("x.npy", VALUES, **options) + "\n",
        "",
    )


def test_help_has_a_flag_for_every_option(cli):
    status, text, _ = cli("show", "--help")
    assert status == 0
    options = tp.TensorPrintConfig.__dataclass_fields__.keys() - {"long_report"}  # It is diff's.
    assert all(f"--{name.replace('_', '-')}" in text for name in options)


def test_descriptor(cli):
    np.save("x.npy", np.asfortranarray(VALUES))
    assert "strides:   [1, 3, 300]" in cli("show", "x.npy", "--descriptor")[1]


def test_narrow_types(cli):
    np.save("b.npy", np.array([1.5], BF16))
    np.save("e.npy", np.array([1.5], ml_dtypes.float8_e5m2))
    assert cli("show", "b.npy", "--dtype", "BF16")[1].endswith("  1.500\n")
    assert cli("show", "e.npy")[1].endswith("  1.500\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing\n.npy"], "no such file"),
        (["cut.npy"], "truncated"),
        (["pickled.npy"], "pickled"),
        (["bf16.npy"], "--dtype"),
        (["x.npy", "--dtype", "bfloat16"], "4-byte"),
        (["x.npy", "--at", "7"], "use -3 to 2"),
        (["x.npy", "--at", "a:b"], "'a:b'"),
        (["x.npy", "--col-limit", "0"], "1 or more"),
        (["x.npy", "--col-limt", "3"], "did you mean '--col-limit'"),
        (["x.npy", "name"], "unnamed"),
        (["two.npz"], "name one"),
        (["two.npz", "wieght"], "did you mean 'weight'"),
        (["."], "folder"),
    ],
)
def test_trouble_is_one_line_and_status_2(cli, words, message):
    np.save("x.npy", VALUES)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    np.save("pickled.npy", np.array([{}]))
    np.save("bf16.npy", np.ones(2, BF16))
    np.savez("two.npz", weight=1, bias=2)
    status, out, errors = cli("show", *words)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_ls(cli):
    np.savez(
        "a.npz",
        layer2=np.zeros((20, 30), np.int16),
        layer10=np.float32([1, np.nan]),
        meta=np.array({}),
    )
    assert cli("ls", "a.npz")[1].split("\n")[:3] == [
        "name     dtype    shape       size",
        "layer2   int16    [20, 30]  1.2 kB",
        "layer10  float32  [2]          8 B",
    ]
    stats = cli("ls", "a.npz", "--stats")[1]
    assert "!  layer10" in stats
    assert "pickled" in stats


def test_quiet_when_the_reader_leaves(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*COMMAND, "show", tmp_path / "x.npy", "--all"], stdout=pipe, stderr=pipe
    ) as show:
        show.stdout.readline()
        show.stdout.close()
        assert (show.stderr.read(), show.wait()) == (b"", 0)


def test_fits_a_real_terminal(tmp_path):
    np.save(tmp_path / "x.npy", VALUES[0])
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    subprocess.run(
        [*COMMAND, "show", tmp_path / "x.npy"], stdout=theirs, env=environment, check=True
    )
    assert 41 < max(map(len, without_color(os.read(ours, 9999).decode()).splitlines())) <= 50


def test_a_suggestion_is_near_the_mistake_or_absent(cli):
    assert "did you mean '--row-limit'" in cli("show", "x.npy", "--row-limt", "3")[2]
    assert "did you mean" not in cli("show", "x.npy", "--stats")[2]
    assert "did you mean" not in cli("show", "x.npy", "--top", "3")[2]
    with pytest.raises(TypeError, match="unknown option 'k'; the options are"):
        tp.show(k=np.ones(2))


def test_integers_in_hex(cli):
    np.save("words.npy", np.int32([0x76543210, -2]))
    for flags in ([], ["--brief"]):
        assert "0x76543210 0xfffffffe" in cli("show", "words.npy", "--int-format", "hex", *flags)[1]
