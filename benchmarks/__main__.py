"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all."""

import importlib
import sys

for name in sys.argv[1:] or [
    "printing",
    "sources",
    "comparing",
    "gpu",
    "pages",
    "diagnosis",
    "kernels",
    "ports",
    "pretrained_ports",
    "onnx_ports",
    "files",
    "text",
    "tosa",
]:
    print(f"\n== {name}")
    importlib.import_module(f"benchmarks.{name}").main()
