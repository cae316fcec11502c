"""What can be tested of TF32 without a GPU. `tests/gpu/` has the rest."""

import subprocess
import sys

import pytest
import torch
from port_support import said
from torch import nn

import tensorprint as tp
from tensorprint.harness import compare_traces, record

pytestmark = pytest.mark.framework

SWITCHES_SCRIPT = """
import torch
from torch import backends
from tensorprint.harness import check_port

def read_switches():
    holders = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "unreadable"
    return [older, backends.cudnn.enabled, *(holder.fp32_precision for holder in holders)]

class Watcher(torch.nn.Linear):
    def forward(self, x):
        assert torch.get_float32_matmul_precision() == "highest"
        assert not backends.cuda.matmul.allow_tf32 and not backends.cudnn.enabled
        return super().forward(x)

{setting}
before, model = read_switches(), Watcher(8, 8)
check_port(model, model, [torch.randn(8, 8)]).assert_ok()
assert read_switches() == before
"""


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
        "backends.fp32_precision = 'tf32'",
    ],
)
def test_check_port_turns_tf32_off_and_restores_every_switch(setting):
    subprocess.run([sys.executable, "-c", SWITCHES_SCRIPT.format(setting=setting)], check=True)


def in_tf32(x):
    return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def recording(activation, *, uses_tf32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), activation, nn.Linear(64, 64))
    if uses_tf32:
        for layer in model[::2]:
            layer.forward = lambda x, y=layer: in_tf32(x) @ in_tf32(y.weight).T + y.bias
    with torch.no_grad(), record(model) as trace:
        model(torch.randn(24, 64))
    trace._allows_tf32 = uses_tf32
    return trace


def test_an_error_that_tf32_explains_gets_no_verdict_also_once_saved(tmp_path):
    expected = recording(nn.GELU(), uses_tf32=False)
    recording(nn.GELU(), uses_tf32=True).save(tmp_path / "port.npz")
    actual = tp.load(tmp_path / "port.npz")
    result = compare_traces(actual, expected)
    assert (result.ok, result.culprit) == (False, None)
    assert "TF32" in said(result) and "noise=0.0004" in said(result)
    compare_traces(actual, expected, noise=0.0004).assert_ok()


def test_a_larger_error_is_located_after_steps_in_tf32():
    actual, expected = recording(nn.SiLU(), uses_tf32=True), recording(nn.GELU(), uses_tf32=False)
    assert compare_traces(actual, expected).culprit == "1"
