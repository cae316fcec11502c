"""Exported graphs as ports, with norms that are written out node by node, and quantised."""

import copy

import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from port_support import said
from torch import nn

from tensorprint.harness import check_port

pytestmark = [pytest.mark.framework, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

X = torch.randn(2, 12, 64, generator=torch.Generator().manual_seed(1))
X[0, 0, 0] = 300  # One scale for a whole activation is coarse if it has an outlier.


def network():
    torch.manual_seed(0)
    # Adding this epsilon changes no float32, so that node hands its input on.
    blocks = [(nn.LayerNorm(64, 1e-12), nn.Linear(64, 64), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Linear(64, 64), *(layer for block in blocks for layer in block)).eval()


def export(model, path):
    torch.onnx.export(model, (X,), path, dynamo=False, opset_version=14)
    return path


def test_a_late_bug_is_not_blamed_on_the_first_norm(tmp_path):
    reference = network()
    port = copy.deepcopy(reference)
    check_port(export(port, tmp_path / "port.onnx"), reference, [X]).assert_ok()
    port[8].weight.data *= 1.01
    assert check_port(export(port, tmp_path / "port.onnx"), reference, [X]).culprit.startswith(
        "/8/"
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantised_activations_draw_no_culprit(tmp_path, per_channel):
    reference, path = network(), tmp_path / "quantised.onnx"
    quantize_dynamic(export(reference, tmp_path / "port.onnx"), path, per_channel=per_channel)
    result = check_port(path, reference, [X])
    assert (result.ok, result.culprit) == (False, None)
    assert "the port quantises its activations at" in said(result)
