"""Reading a million numbers from text, beside `np.loadtxt` on the same numbers, spelt alike, in rows."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensorprint as tp
from benchmarks.timing import report, seconds

SIDE = 1000


def main() -> None:
    floats = np.random.default_rng(0).standard_normal((SIDE, SIDE))
    short = floats.round(4)
    with np.printoptions(threshold=sys.maxsize):
        as_repr = repr(short.astype(np.float32))
    with tempfile.TemporaryDirectory() as folder:
        rows, other = Path(folder, "rows.txt"), Path(folder, "other.txt")

        def case(name: str, values: np.ndarray, form: str, gap: str, text: str = "") -> None:
            np.savetxt(rows, values, form, gap)
            other.write_text(text)
            ours = seconds(lambda: tp.load(other if text else rows))
            report(name, ours, loadtxt=seconds(lambda: np.loadtxt(rows, delimiter=gap)))

        case("savetxt", floats, "%.18e", " ")
        case("CSV, 4 decimals", floats, "%.4f", ",")
        case("CSV, integers", floats * 1000, "%d", ",")
        case("one column", floats.ravel(), "%.6f", " ")
        case("one row", floats.reshape(1, -1), "%.6f", " ")
        case("half zeros", np.maximum(floats, 0), "%.6e", " ")
        case("with -inf", np.where(floats > 0, floats, -np.inf), "%.4f", " ")
        lines = [" ".join(map("{:.4f}".format, row)) for row in floats]
        german = "\n".join(lines).replace(" ", ";").replace(".", ",")
        case("semicolons, decimal commas", floats, "%.4f", " ", german)
        logged = "".join(f"12:00:00.{nth} [sim] {line}\n" for nth, line in enumerate(lines))
        case("rows in a log", floats, "%.4f", " ", logged)
        case("JSON", floats, "%.17g", " ", json.dumps(floats.tolist()))
        case("NumPy's repr", short, "%.4e", " ", as_repr)
        own = tp.format_tensor(floats, tp.TensorPrintConfig.unlimited(float_precision=4))
        case("print_tensor", floats, "%.4f", " ", own)
