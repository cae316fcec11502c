"""`tensorprint gdb`: install the script that adds `tp` and `tp-diff` to gdb."""

from __future__ import annotations

import argparse
import hashlib
import os
import sys
from pathlib import Path

from tensorprint.api.files import write_atomically
from tensorprint.cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this subcommand's arguments and help to `parser`."""
    parser.epilog = 'example:\n  gdb -x "$(tensorprint gdb)" ./program'


def run(args: argparse.Namespace) -> int:
    """Print the path of a copy of the script. The copy names this Python, which PATH may lack."""
    script = Path(__file__).with_name("gdb_script.py").read_text("utf-8")
    script = script.replace('PYTHON = "python3"', f"PYTHON = {sys.executable!a}")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorprint")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"gdb-{hashlib.sha256(script.encode()).hexdigest()[:16]}.py"
    with write_atomically(path) as file:
        file.write(script.encode())
    output.emit([str(path)])
    return 0
