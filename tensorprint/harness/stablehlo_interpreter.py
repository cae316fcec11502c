"""Running StableHLO's interpreter in a child process, because it aborts on operations that it lacks.

The child runs this same file as a script.
"""

from __future__ import annotations

import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

# JAX writes erf, top_k and others in the CHLO dialect, which the interpreter does not know.
_LOWER_CHLO = "builtin.module(func.func(chlo-legalize-to-stablehlo,canonicalize))"
# With run_path the child need not import this package, and this folder stays off its sys.path.
_RUN_SCRIPT = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
_MAX_ERROR_LENGTH = 300  # characters; the message may quote a whole constant


def interpret(module_text: str) -> list[np.ndarray[Any, Any]]:
    """Return the results of a module's function `main`, which must take no arguments."""
    with tempfile.TemporaryDirectory() as folder:
        results_path = Path(folder, "results.npz")
        child = subprocess.run(
            [sys.executable, "-c", _RUN_SCRIPT, __file__, results_path],
            input=module_text.encode(),
            capture_output=True,
            check=False,
        )
        if child.returncode:
            raise RuntimeError(_describe_crash(child))
        with np.load(results_path) as archive:
            return list(archive.values())


def _describe_crash(child: subprocess.CompletedProcess[bytes]) -> str:
    if child.returncode == -signal.SIGFPE:
        return "it stopped at an integer division by zero; pass inputs that have none"
    error_lines = child.stderr.decode(errors="replace").strip().splitlines()
    if error_lines:
        return error_lines[-1][:_MAX_ERROR_LENGTH]
    return f"it ended with status {child.returncode}"


def _interpret_in_this_process(module_text: str, results_path: str) -> None:
    """Evaluate the module's `main`, and save its results as an .npz file."""
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(module_text)
        if "chlo." in module_text:
            stablehlo.register_stablehlo_passes()
            passmanager.PassManager.parse(_LOWER_CHLO).run(module.operation)
        np.savez(results_path, *map(np.array, stablehlo.eval_module(module, [])))


if __name__ == "__main__":
    _interpret_in_this_process(sys.stdin.buffer.read().decode(), results_path=sys.argv[2])
