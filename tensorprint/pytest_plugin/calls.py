"""Recovering the arguments of the comparison that failed, from the frames of its traceback.

Values are only looked up. Nothing of the user's is called or evaluated again.
"""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from collections.abc import Sequence
from types import FrameType, ModuleType, TracebackType
from typing import Any, Literal, NamedTuple

# When the function that failed broadcasts its arguments. "scalars": only if one of them is 0-D.
Broadcasts = Literal["never", "scalars", "always"]


class FailedCall(NamedTuple):
    """The two sides of a failed comparison, and how the function that failed judged them."""

    actual: Any
    expected: Any
    keywords: dict[str, Any]  # the arguments that make `compare` judge them in the same way
    broadcasts: Broadcasts = "never"
    has_report: bool = False  # True for tensorprint's own assertions
    ignore: Sequence[str] = ()  # the globs of the leaves that the assertion left out


class _Predicate(NamedTuple):
    """A function that is used in a bare assert, as in `assert np.allclose(a, b)`."""

    module: str
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    broadcasts: Broadcasts


_EXACT = {"rtol": 0, "atol": 0, "check_dtype": False}
_ALLCLOSE = {"rtol": 1e-5, "atol": 1e-8, "equal_nan": False, "check_dtype": False}
_TOLERANCES = ("rtol", "atol", "equal_nan")
_PREDICATES = (
    _Predicate("numpy", "allclose", ("a", "b", *_TOLERANCES), _ALLCLOSE, "always"),
    _Predicate("numpy", "array_equal", ("a1", "a2", "equal_nan"), _EXACT, "never"),
    _Predicate("torch", "allclose", ("input", "other", *_TOLERANCES), _ALLCLOSE, "always"),
    _Predicate("torch", "equal", ("input", "other"), _EXACT, "never"),
)
_ASSERT_CLOSE_MODULES = ("torch.testing._comparison", "tensorprint.api.compare")
_ASSERT_CLOSE_KEYWORDS = ("rule", *_TOLERANCES, "check_dtype", "outliers", "broadcast")


def find_failed_call(trace: TracebackType) -> FailedCall | None:
    """Return the comparison of tensors that raised this traceback, if it is one that we know."""
    frames = list(traceback.walk_tb(trace))
    for frame, _ in frames:
        if (call := _read_assertion_frame(frame)) is not None:
            return call
    last_frame, line_number = frames[-1]
    try:
        return _read_bare_assert(last_frame, line_number)
    except (SyntaxError, ValueError, KeyError):  # Its arguments are not plain names or literals.
        return None


def _read_assertion_frame(frame: FrameType) -> FailedCall | None:
    """Return the call, if this is the frame of an assertion of NumPy, torch or tensorprint."""
    module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    is_numpy = module.startswith("numpy.testing.")
    if is_numpy and function in ("assert_allclose", "assert_array_equal"):
        variables = frame.f_locals
        is_strict = bool(variables.get("strict"))
        keywords = {"rtol": 0, "atol": 0, "equal_nan": True, "check_dtype": is_strict}
        keywords |= {name: variables[name] for name in _TOLERANCES if name in variables}
        broadcasts: Broadcasts = "never" if is_strict else "scalars"
        return FailedCall(variables["actual"], variables["desired"], keywords, broadcasts)
    if is_numpy and function == "assert_array_almost_equal":
        variables = frame.f_locals
        keywords = {**_EXACT, "atol": 1.5 * 10.0 ** -variables["decimal"], "equal_nan": True}
        return FailedCall(variables["actual"], variables["desired"], keywords, "scalars")
    if function == "assert_close" and module in _ASSERT_CLOSE_MODULES:
        variables = frame.f_locals
        keywords = {name: variables[name] for name in _ASSERT_CLOSE_KEYWORDS if name in variables}
        is_ours = module.startswith("tensorprint.")
        sides, globs = (variables["actual"], variables["expected"]), variables.get("globs", ())
        return FailedCall(*sides, keywords, has_report=is_ours, ignore=globs)
    return None


def _read_bare_assert(frame: FrameType, line_number: int) -> FailedCall | None:
    """Return the call, if this line is one assert statement on one of the `_PREDICATES`."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    statements = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assert) and node.lineno <= line_number <= (node.end_lineno or 0)
    ]
    if len(statements) != 1 or not isinstance(call := statements[0].test, ast.Call):
        return None
    predicate = _find_predicate(_look_up(call.func, frame))
    if predicate is None:
        return None
    nodes = dict(zip(predicate.parameters, call.args, strict=False))
    nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    if not set(nodes) <= set(predicate.parameters):
        return None
    arguments = {name: _look_up(node, frame) for name, node in nodes.items()}
    actual, expected = (arguments.pop(name) for name in predicate.parameters[:2])
    return FailedCall(actual, expected, predicate.defaults | arguments, predicate.broadcasts)


def _find_predicate(function: object) -> _Predicate | None:
    for predicate in _PREDICATES:
        module = sys.modules.get(predicate.module)
        if module is not None and function is getattr(module, predicate.name):
            return predicate
    return None


def _look_up(node: ast.expr, frame: FrameType) -> Any:
    """Return the value of a name, a module's attribute or a literal.

    Raise ValueError for any other expression, since evaluating it could run the user's code.
    """
    if isinstance(node, ast.Name):
        variables = frame.f_locals if node.id in frame.f_locals else frame.f_globals
        return variables[node.id]
    if isinstance(node, ast.Attribute):
        owner = _look_up(node.value, frame)
        if isinstance(owner, ModuleType):
            return vars(owner)[node.attr]
    return ast.literal_eval(node)
