import numpy as np
import pytest
import torch

from tensorprint.sources.adapters.torch import DeviceTensor
from tensorprint.sources.aliasing import share_memory
from tensorprint.sources.resolve import as_source

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("adapt", [as_source, DeviceTensor])
@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        (np.s_[:], np.s_[:], True),
        (np.s_[:3], np.s_[2:], True),
        (np.s_[:2], np.s_[2:], False),
        (np.s_[:, ::2], np.s_[:, 1::2], False),
        (np.s_[:0], np.s_[:], False),
    ],
)
def test_views_share_memory_only_if_an_element_is_in_both(adapt, first, second, is_shared):
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16)
    assert share_memory(adapt(tensor[first]), adapt(tensor[second])) == is_shared
    assert not share_memory(adapt(tensor[first]), adapt(tensor.clone()[second]))


def test_equal_addresses_on_two_devices_are_not_shared():
    tensor = torch.zeros(4)
    first, second = DeviceTensor(tensor), DeviceTensor(tensor)
    first.device, second.device = "cuda:0", "cuda:1"
    assert not share_memory(first, second)
