"""Run something two ways and compare: a kernel, a compiler pass or an exported model."""

from tensorprint.harness.differential import run_and_compare
from tensorprint.harness.inputs import fake_inputs
from tensorprint.harness.kernels.check import KernelCheck, check_kernel
from tensorprint.harness.result import RunResult
from tensorprint.harness.run import run_model
from tensorprint.harness.specs import SpecCheck, TensorSpec, check_specs, load_specs

__all__ = [
    "KernelCheck", "RunResult", "SpecCheck", "TensorSpec", "check_kernel",
    "check_specs", "fake_inputs", "load_specs",
    "run_and_compare", "run_model",
]  # fmt: skip
