"""StableHLO's interpreter, in a process of its own: it aborts on an operation that it lacks."""

from __future__ import annotations

import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

# JAX writes erf, top_k and others in the CHLO dialect, which the interpreter does not know.
_LOWERING = "builtin.module(func.func(chlo-legalize-to-stablehlo,canonicalize))"


def interpreted(module: str) -> list[np.ndarray[Any, Any]]:
    """The results of a module's `main`, which takes no arguments."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.npz")
        # By run_path, so that the child needs no way to import this package.
        start = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
        child = subprocess.run(
            [sys.executable, "-c", start, __file__, results],
            input=module.encode(),
            capture_output=True,
            check=False,
        )
        if child.returncode:
            raise RuntimeError(_last_words(child))
        with np.load(results) as archive:
            return list(archive.values())


def _last_words(child: subprocess.CompletedProcess[bytes]) -> str:
    if child.returncode == -signal.SIGFPE:
        return "it stopped at an integer division by zero; pass inputs that have none"
    lines = child.stderr.decode(errors="replace").strip().splitlines()
    return lines[-1][:300] if lines else f"it ended with status {child.returncode}"


def _interpret(text: str, results: str) -> None:
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        if "chlo." in text:
            stablehlo.register_stablehlo_passes()
            passmanager.PassManager.parse(_LOWERING).run(module.operation)
        np.savez(results, *map(np.array, stablehlo.eval_module(module, [])))


if __name__ == "__main__":
    _interpret(sys.stdin.buffer.read().decode(), sys.argv[2])
