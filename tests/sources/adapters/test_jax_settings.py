import io

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

import tensorprint as tp

pytestmark = pytest.mark.framework

VALUES = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
WRONG = np.where(np.arange(128) < 124, VALUES, np.float32(np.nan))
SETTINGS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "transfer_guard": lambda: jax.transfer_guard("disallow_explicit"),
    "dtype_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "no_tracing": lambda: jax.no_tracing(True),
    "disable_jit": jax.disable_jit,
    "mesh": lambda: jax.set_mesh(jax.make_mesh((2,), ("x",))),
}


@pytest.fixture
def off_the_host(monkeypatch):
    monkeypatch.setattr("tensorprint.sources.adapters.jax._on_host", lambda array: False)


def assert_as_on_the_host(actual, expected):
    found, wanted = tp.compare(actual, expected), tp.compare(WRONG, VALUES)
    assert (found.mismatches, found.findings) == (wanted.mismatches, wanted.findings)
    tp.assert_close(expected, VALUES)
    assert tp.summarize(actual).nans == 512
    assert tp.format_tensor(actual) == tp.format_tensor(WRONG)
    tp.show(actual, file=(shown := io.StringIO()), color=True)
    assert "nan" in shown.getvalue()


@pytest.mark.parametrize("setting", SETTINGS)
def test_jax_settings(off_the_host, setting):
    sides, key = [jax.numpy.asarray(side) for side in (WRONG, VALUES)], jax.random.key(7)
    with SETTINGS[setting]():
        assert_as_on_the_host(*sides)
        assert tp.summarize(key).max == 7


def test_a_transfer_guard_on_the_host():
    sides = [jax.numpy.asarray(side) for side in (WRONG, VALUES)]
    with SETTINGS["transfer_guard"]():
        assert_as_on_the_host(*sides)


def test_a_mesh_inside_jit_stays_set(off_the_host):
    sides = [jax.numpy.asarray(side) for side in (WRONG, VALUES)]

    def traced(x):
        assert_as_on_the_host(*sides)
        assert jax.sharding.get_abstract_mesh().axis_names == ("x",)
        return x

    with SETTINGS["mesh"]():
        jax.jit(traced)(1.0)
        assert jax.sharding.get_mesh().axis_names == ("x",)


@pytest.mark.parametrize("place", ["pinned_host", "a mesh of 1", "a mesh of 2"])
def test_jax_placements(off_the_host, place):
    if place == "pinned_host":
        sharding = SingleDeviceSharding(jax.devices()[0], memory_kind=place)
    else:
        sharding = NamedSharding(jax.make_mesh((int(place[-1]),), ("x",)), PartitionSpec("x"))
    sides = jax.device_put(WRONG, sharding), jax.numpy.asarray(VALUES)
    with SETTINGS["transfer_guard"]():
        assert_as_on_the_host(*sides)
