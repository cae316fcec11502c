"""`check_kernel` and `check_port` keep each tensor on the device where it belongs."""

import copy

import pretend_gpu
import pytest
import torch
from torch import nn

from tensorprint.harness import check_kernel, check_port


def test_a_kernel_is_explored_and_probed_on_its_device():
    x = torch.randn(32, 100, generator=torch.Generator().manual_seed(0)).half()
    x = x.to(pretend_gpu.DEVICE)

    def kernel(x, columns=100):
        assert x.device.type == "pretend"
        return x[:, :columns].float().sum(-1).half()

    check_kernel(kernel, lambda x: x.sum(-1), [x], explore=True).assert_ok()
    result = check_kernel(lambda x: kernel(x, 96), lambda x: x.sum(-1), [x])
    assert "it ignores x[:, 96:100]" in str(result)


@pytest.mark.parametrize("reference_device", ["cpu", pretend_gpu.DEVICE])
def test_a_port_and_its_reference_may_be_on_different_devices(reference_device):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64))
    port, x = copy.deepcopy(reference).bfloat16().to(pretend_gpu.DEVICE), torch.randn(24, 64)
    reference.to(reference_device)
    check_port(port, reference, [x]).assert_ok()
    port[2] = nn.GELU("tanh")
    assert check_port(port, reference, [x]).culprit == "2"
