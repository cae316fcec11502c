import io
import shutil
import subprocess

import dask.array as da
import jax
import numpy as np
import pytest
import scipy.sparse
import torch
import xarray as xr
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import tensorprint as tp

pytestmark = pytest.mark.framework


def shown(*arguments, **options):
    tp.show(*arguments, file=(file := io.StringIO()), **options)
    return file.getvalue()


def test_a_module_with_its_gradients_and_buffers():
    module = torch.nn.BatchNorm1d(9)
    module(torch.randn(4, 9)).sum().backward()
    names = [line.split()[0] for line in shown(module).splitlines()[2:-1]]
    assert names[:3] == ["weight", "weight.grad", "bias"] and "running_var" in names
    assert "requires_grad" in shown(module.weight)


def test_tensors_of_every_kind():
    assert "[y 2, x 3]" in shown(xr.DataArray(np.ones((2, 3)), dims=("y", "x")), at={"y": 1})
    assert "meta" in shown(torch.empty(3, device="meta"))
    assert "not read whole" in shown(da.ones((10**5, 10**5), chunks=1000))
    assert "diagonal" in shown(scipy.sparse.eye_array(10**6, format="csr"), color=True)
    assert "lower triangular" in shown(jax.numpy.tri(4))
    jax.jit(lambda x: print(shown(x)))(1.0)


def test_a_report_takes_the_names_of_xarray(rng):
    expected = xr.DataArray(rng.normal(size=(8, 9, 9)), dims=("head", "q", "k"))
    actual = expected.copy()
    actual[5] = rng.normal(size=(9, 9))
    assert "head 5" in tp.compare(actual, expected).findings[0].message


@pytest.fixture
def shell():
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


def test_in_a_notebook(shell):
    with capture_output() as captured:
        shell.run_cell("import numpy, tensorprint as tp\nx = numpy.eye(3)\ntp.show(x[1:])")
    assert "x[1:]: float64[2, 3]" in captured.outputs[0].data["text/plain"]
    assert "tp-view" in captured.outputs[0].data["text/html"]
    for magic, is_ours in (("load_ext", True), ("unload_ext", False)):
        shell.run_line_magic(magic, "tensorprint")
        for tensor in (np.eye(3), torch.nn.Parameter(torch.eye(3)), jax.numpy.eye(3)):
            bundle = shell.display_formatter.format(tensor)[0]
            assert ("text/html" in bundle) == ("diagonal" in bundle["text/plain"]) == is_ours


PROGRAM = """
#include <array>
#include <cstdint>
#include <vector>
struct __half { uint16_t bits; };
void stop() {}
int main() {
  float grid[2][3] = {{1, 2, 3}, {4, 5, 6}}, *p = &grid[0][0], *null = nullptr;
  std::vector<float> v = {1, 2, 3, 4, 5, 0};
  std::array<std::array<int8_t, 2>, 2> a = {{{-1, 2}, {3, 4}}};
  uint16_t codes[2] = {0x3f80, 0x4000}, *bf = codes;
  __half h[1] = {{0x3c00}};
  int M = 2;
  stop();
}
"""


def test_gdb(cli, tmp_path, monkeypatch):
    assert shutil.which("gdb"), "this test needs gdb on PATH"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "a.cpp").write_text(PROGRAM)
    subprocess.run(["g++", "-g", "a.cpp"], check=True)
    wanted = {
        "tp grid": 'Tensor "grid": shape = [2, 3]\n  1.000 2.000 3.000\n  4.000 5.000 6.000\n',
        "tp p + 1 M,2 --strides 3,1 --float-precision 0": "  2 3\n  5 6\n",
        "tp v -1,2 --brief": "v: float32[3, 2]",
        "tp a": "  -1  2\n   3  4\n",
        "tp bf 2 --dtype bfloat16": "  1.000 2.000\n",
        "tp h": "  1.000\n",
        "tp-diff v grid": "1 of 6 elements",
        "tp-diff bf p 2 --dtype bf16 --ignore-dtype": "Tensors match",
        "tp null 4": "tp: Cannot access memory at address 0x0\n",
        "tp p": "give the shape of p",
        "tp v 7": "v has 24",
        "tp grid --at 9": "out of range",
    }
    lines = ["break stop", "run", "up", *(each for line in wanted for each in ("echo @@", line))]
    words = [
        "gdb",
        "-nx",
        "-batch",
        "-x",
        cli("gdb")[1].strip(),
        *(f"--eval-command={line}" for line in lines),
        "a.out",
    ]
    out = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    for text, found in zip(wanted.values(), out.split("@@")[1:], strict=True):
        assert text in found and "Traceback" not in found
