"""Ports that FSDP wraps, in a group of one process."""

import copy

import pytest
import torch
from port_support import said
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tensorprint.harness import check_port

pytestmark = [pytest.mark.framework, pytest.mark.filterwarnings("ignore:FSDP is switching")]

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def reference():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    yield nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    distributed.destroy_process_group()


@pytest.mark.parametrize(("activation", "culprit"), [(nn.GELU(), None), (nn.SiLU(), "1")])
def test_a_fully_sharded_port(reference, activation, culprit):
    port = copy.deepcopy(reference)
    port[1] = activation
    result = check_port(fully_shard(port, mesh=init_device_mesh("cpu", (1,))), reference, [X])
    assert (result.ok, result.culprit) == (culprit is None, culprit)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_gradients_of_flat_weights(reference, use_orig_params):
    port = FullyShardedDataParallel(
        copy.deepcopy(reference),
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
        use_orig_params=use_orig_params,
    )
    result = check_port(port, reference, [X], backward=True)
    assert result.ok and ("were not compared" in said(result)) == use_orig_params
