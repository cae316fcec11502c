"""Recovering the arguments of the comparison that failed, from the frames of its traceback.

Values are only looked up. Nothing of the user's is called or evaluated again.
"""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from types import FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple


class FailedCall(NamedTuple):
    actual: Any
    expected: Any
    compare_options: dict[str, Any]  # keywords of `compare`
    broadcasts: str = "never"  # or "scalars", or "always": as the function that failed does
    has_report: bool = False


_EXACT = {"rtol": 0, "atol": 0, "check_dtype": False}
_ALLCLOSE = {"rtol": 1e-5, "atol": 1e-8, "equal_nan": False, "check_dtype": False}
# (module, function) -> its parameters, its defaults, and whether it broadcasts
_PREDICATES: dict[tuple[str, str], tuple[tuple[str, ...], dict[str, Any], str]] = {
    ("numpy", "allclose"): (("a", "b", "rtol", "atol", "equal_nan"), _ALLCLOSE, "always"),
    ("numpy", "array_equal"): (("a1", "a2", "equal_nan"), _EXACT, "never"),
    ("torch", "allclose"): (("input", "other", "rtol", "atol", "equal_nan"), _ALLCLOSE, "always"),
    ("torch", "equal"): (("input", "other"), _EXACT, "never"),
}


def failed_call(trace: TracebackType) -> FailedCall | None:
    frames = list(traceback.walk_tb(trace))
    for frame, _ in frames:
        if (call := _assertion_function(frame)) is not None:
            return call
    return _bare_assert(*frames[-1])


def _assertion_function(frame: FrameType) -> FailedCall | None:
    module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    if module.startswith("numpy.testing.") and function in (
        "assert_allclose",
        "assert_array_equal",
    ):
        names = frame.f_locals
        compare_options: dict[str, Any] = {"rtol": 0, "atol": 0, "equal_nan": True}
        compare_options |= {name: names[name] for name in compare_options if name in names}
        strict = bool(names.get("strict"))
        compare_options["check_dtype"] = strict
        return FailedCall(
            names["actual"], names["desired"], compare_options, "never" if strict else "scalars"
        )
    if module.startswith("numpy.testing.") and function == "assert_array_almost_equal":
        names = frame.f_locals
        compare_options = {**_EXACT, "atol": 1.5 * 10.0 ** -names["decimal"], "equal_nan": True}
        return FailedCall(names["actual"], names["desired"], compare_options, "scalars")
    if function == "assert_close" and module in (
        "torch.testing._comparison",
        "tensorprint.api.compare",
    ):
        names = frame.f_locals
        wanted = ("rule", "rtol", "atol", "equal_nan", "check_dtype", "outliers", "broadcast")
        compare_options = {name: names[name] for name in wanted if name in names}
        return FailedCall(
            names["actual"], names["expected"], compare_options, has_report="rule" in names
        )
    return None


def _bare_assert(frame: FrameType, line: int) -> FailedCall | None:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        (statement,) = (
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Assert) and node.lineno <= line <= (node.end_lineno or 0)
        )
        call = statement.test
        if not isinstance(call, ast.Call):
            return None
        function = _looked_up(call.func, frame)
        for (module, name), (parameters, defaults, broadcasts) in _PREDICATES.items():
            if module in sys.modules and function is getattr(sys.modules[module], name):
                nodes = {
                    **dict(zip(parameters, call.args, strict=False)),
                    **{str(k.arg): k.value for k in call.keywords},
                }
                given = {name: _looked_up(node, frame) for name, node in nodes.items()}
                actual, expected = (given.pop(side) for side in parameters[:2])
                return (
                    FailedCall(actual, expected, defaults | given, broadcasts)
                    if set(given) <= set(parameters)
                    else None
                )
    except (SyntaxError, ValueError, KeyError):  # Not one assert, or not on plain names.
        pass
    return None


def _looked_up(node: ast.expr, frame: FrameType) -> Any:
    """A name, a module's attribute or a literal. Anything else could run the user's code."""
    if isinstance(node, ast.Name):
        return (frame.f_locals if node.id in frame.f_locals else frame.f_globals)[node.id]
    if isinstance(node, ast.Attribute) and isinstance(
        owner := _looked_up(node.value, frame), ModuleType
    ):
        return vars(owner)[node.attr]
    return ast.literal_eval(node)
