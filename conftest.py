"""Set-up for all tests, those in docstrings included."""

import os
import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, configuration, settings

import tensorprint as tp

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"  # for the sharding tests
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core, and torch's threads would spin while they wait for each other.
    os.environ.setdefault("MKL_NUM_THREADS", "1")
for variable in ("NO_COLOR", "FORCE_COLOR"):
    os.environ.pop(variable, None)

configuration.set_hypothesis_home_dir(os.path.join(tempfile.gettempdir(), "tensorprint-hypothesis"))
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _examples_run_in_a_scratch_folder(request, doctest_namespace):
    doctest_namespace.update(tp=tp, np=np, ml_dtypes=ml_dtypes)
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture(autouse=True)
def _a_broken_diagnosis_fails_the_test(monkeypatch):
    def fail(error):
        pytest.fail(f"the search for a cause raised {error!r}")

    monkeypatch.setattr("tensorprint.diagnosis.search.report_failed_search", fail)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes small tensors take the paths of large ones: many tasks, blocks and threads."""
    monkeypatch.setattr("tensorprint.sources.map_reduce.TASK_SIZE", 64)
    monkeypatch.setattr("tensorprint.sources.map_reduce.BLOCK_SIZE", 16)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in a scratch folder; gives its status, output and errors."""
    from tensorprint.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run
