"""Run something two ways and compare: a kernel, a compiler pass or an exported model."""

from tensorprint.harness.differential import run_and_compare
from tensorprint.harness.inputs import fake_inputs
from tensorprint.harness.kernels.check import check_kernel
from tensorprint.harness.kernels.result import KernelCheck
from tensorprint.harness.result import RunResult
from tensorprint.harness.run import run_model
from tensorprint.harness.specs import TensorSpec, check_specs, load_specs
from tensorprint.harness.traces.check_port import check_port
from tensorprint.harness.traces.compare import compare_traces
from tensorprint.harness.traces.recording import record, tap
from tensorprint.harness.traces.result import TraceComparison
from tensorprint.harness.traces.trace import Trace

__all__ = [
    "KernelCheck", "RunResult", "TensorSpec", "Trace", "TraceComparison",
    "check_kernel", "check_port", "check_specs", "compare_traces", "fake_inputs", "load_specs",
    "record", "run_and_compare", "run_model", "tap",
]  # fmt: skip
