"""The page's style sheet, and its script joined from the modules in `assets/`.

A page must be self-contained, so the modules share one scope: their top-level names must differ,
and each import must be one line of the form `import { a, b } from "./c.js";`.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

ASSETS = Path(__file__).parent / "assets"

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)
_BLOCK_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)


@functools.cache
def read_style_sheet() -> str:
    """Return the style sheet without its comments."""
    return _minify((ASSETS / "page.css").read_text("utf-8"))


@functools.cache
def build_script() -> str:
    """Return `main.js` and all that it imports as one script, which defines no global names."""
    modules: dict[str, str] = {}
    _add_module("main.js", modules)
    return '(() => {"use strict";\n' + _minify("\n".join(modules.values())) + "\n})();"


def _add_module(name: str, modules: dict[str, str]) -> None:
    """Add a module's code to `modules`, after that of the modules which it imports."""
    code = (ASSETS / name).read_text("utf-8")
    for imported in _IMPORT.findall(code):
        if imported not in modules:
            _add_module(imported, modules)
    modules[name] = _EXPORT.sub("", _IMPORT.sub("", code))


def _minify(code: str) -> str:
    """Drop comments and indentation, since every output of a notebook carries its own copy."""
    lines = (line.strip() for line in _BLOCK_COMMENT.sub("", code).splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("//"))
