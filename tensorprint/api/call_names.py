"""Finding the names that the caller gave to the arguments of a call."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tensorprint.formatting import text

_MAX_NAME_WIDTH = 48
_LITERALS = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.JoinedStr)  # These need no name.
_WRAPPER_MODULES = ("tensorprint.", "torch._dynamo")


def find_argument_names(function: object, values: Sequence[object]) -> list[str | None]:
    """Return a name for each positional argument of the running call to `function`.

    The names come from the source of the call, or else from the caller's variables.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_WRAPPER_MODULES):
        frame = frame.f_back
    expressions = _read_call_source(frame, function)
    if expressions is not None and len(expressions) == len(values):
        return list(expressions)
    with _borrow_locals(frame) as variables:
        return [_find_variable(value, [variables, frame.f_globals]) for value in values]


@contextmanager
def _borrow_locals(frame: FrameType) -> Iterator[Mapping[str, Any]]:
    """Yield a frame's local variables, and afterwards clear the copy that reading them made.

    Before Python 3.13, reading `f_locals` stores a snapshot in the frame. It would keep every local
    tensor alive until the function returns, even one that the function deletes.
    """
    variables, code = frame.f_locals, frame.f_code
    try:
        yield variables
    finally:
        is_snapshot = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
        if is_snapshot and not _is_in_use(frame):
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                variables.pop(name, None)


def _is_in_use(frame: FrameType) -> bool:
    """Return whether the function itself, or a debugger, may rely on the frame's snapshot."""
    return frame.f_trace is not None or not {"locals", "vars"}.isdisjoint(frame.f_code.co_names)


def _read_call_source(frame: FrameType, function: object) -> tuple[str | None, ...] | None:
    """Return the source text of each argument, or None if the call's source cannot be found."""
    import executing

    try:
        running = executing.Source.executing(frame)
        call: Any = running.node
        # In `list(map(tp.show, xs))`, the call that is running is that of `list`.
        if not isinstance(call, ast.Call) or _look_up(frame, call.func) is not function:
            return None
        return _extract_arguments(call, running.source.text)
    except Exception:  # The source has changed, or the code was rewritten.
        return None


@functools.lru_cache(256)
def _extract_arguments(call: ast.Call, source: str) -> tuple[str | None, ...] | None:
    """Return the source of each positional argument, with None for a literal.

    Return None for a call with `*args`, whose expressions do not line up with its values.
    """
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return None

    def extract(argument: ast.expr) -> str:
        one_line = re.sub(r"\s*\n\s*", " ", ast.get_source_segment(source, argument) or "")
        return text.shorten(one_line, _MAX_NAME_WIDTH)

    return tuple(None if isinstance(node, _LITERALS) else extract(node) for node in call.args)


def _look_up(frame: FrameType, node: ast.expr) -> object:
    """Return the value of a name or a dotted name, without running any of the user's code."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_look_up(frame, node.value), node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    code = frame.f_code
    is_local = node.id in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)
    if not is_local and node.id in frame.f_globals:
        return frame.f_globals[node.id]
    with _borrow_locals(frame) as variables:
        return variables.get(node.id)


def _find_variable(value: object, scopes: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the name of a variable that holds `value`, from the first scope that has one."""
    for scope in scopes:
        holders = [name for name, held in list(scope.items()) if held is value]
        # pytest keeps the parts of an assert statement under names such as "@py_assert3".
        names = [name for name in holders if name.isidentifier() and not name.startswith("_")]
        # Many variables hold the same None or 0, and any of them may be meant.
        if len(names) == 1 or (names and not isinstance(value, int | str | None)):
            return names[0]
    return None
