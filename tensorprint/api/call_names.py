"""What the caller calls the things that it passed."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tensorprint.formatting import text

_LONGEST = 48  # columns of a name
_SELF_EVIDENT = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.JoinedStr)


def names_in_call(function: object, things: Sequence[object]) -> list[str | None]:
    """From the source of the call, or without one from the caller's variables."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("tensorprint.", "torch._dynamo")
    ):
        frame = frame.f_back
    written = _arguments(frame, function)
    if written is None or len(written) != len(things):
        return [_variable(frame, thing) for thing in things]
    return list(written)


def _arguments(frame: FrameType, function: object) -> tuple[str | None, ...] | None:
    import executing

    try:
        running = executing.Source.executing(frame)
        call: Any = running.node
        # In `list(map(tp.show, xs))` the call that runs is not ours.
        is_ours = isinstance(call, ast.Call) and _value(frame, call.func) is function
        return _texts(call, running.source.text) if is_ours else None
    except Exception:  # The source has changed, or the code was rewritten.
        return None


@functools.lru_cache(256)
def _texts(call: ast.Call, source: str) -> tuple[str | None, ...] | None:
    if any(isinstance(each, ast.Starred) for each in call.args):
        return None
    return tuple(
        None
        if isinstance(each, _SELF_EVIDENT)
        else text.shortened(
            re.sub(r"\s*\n\s*", " ", ast.get_source_segment(source, each) or ""), _LONGEST
        )
        for each in call.args
    )


def _value(frame: FrameType, node: ast.expr) -> object:
    """Of a dotted name, with no code of the user's run."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(frame, node.value), node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    is_local = (
        node.id in frame.f_code.co_varnames + frame.f_code.co_freevars + frame.f_code.co_cellvars
    )
    return (
        frame.f_locals.get(node.id)
        if is_local or node.id not in frame.f_globals
        else frame.f_globals[node.id]
    )


def _variable(frame: FrameType, thing: object) -> str | None:
    for scope in (frame.f_locals, frame.f_globals):
        names = [
            name
            for name, value in list(scope.items())
            if value is thing and not name.startswith("_")
        ]
        # Many variables are None or 0, and any of them may be meant.
        if len(names) == 1 or (names and not isinstance(thing, int | str | None)):
            return names[0]
    return None
