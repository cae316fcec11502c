"""Describe the causes in which actual holds the right values at the wrong positions."""

from __future__ import annotations

import math
from typing import Any

from tensorprint.diagnosis.explanations.moves import (
    AxisPermutation,
    BitXor,
    Flip,
    GroupReversal,
    Interleaving,
    Move,
    Regrouping,
    RepeatedSlice,
    Reshape,
    Shift,
    Shuffle,
    SliceOrder,
    Transpose,
)
from tensorprint.formatting import text
from tensorprint.nditer import Shape
from tensorprint.reports.causes.phrases import Axes, Description, subscript

_LISTED_SLICES = 8
_LAYOUT_NAMES = {
    (0, 2, 3, 1): "NHWC for NCHW",
    (0, 3, 1, 2): "NCHW for NHWC",
    (1, 0): "column-major for row-major",
}
_REGROUPINGS = {
    "within_tiles": "each {0} x {0} tile is transposed",
    "tile_grid": "the grid of {0} x {0} tiles is transposed",
    "stored_as_tiles": "actual is stored tile by tile ({0} x {0})",
    "read_as_tiles": "row-major memory was read as {0} x {0} tiles",
    "heads": "the rows and {0} groups of columns (heads?) are swapped",
}


def describe_move(move: Move, axes: Axes) -> Description:
    """Return the statement, the NumPy expression and the details of a move."""
    match move:
        case Flip():
            return _describe_flip(move, axes)
        case Shift():
            return _describe_shift(move, axes)
        case AxisPermutation():
            return _describe_axis_permutation(move.transpose, axes)
        case Regrouping():
            return _describe_regrouping(move, axes)
        case GroupReversal():
            return _describe_group_reversal(move, axes)
        case Interleaving():
            return _describe_interleaving(move, axes)
        case SliceOrder():
            return _describe_slice_order(move, axes)
        case RepeatedSlice():
            return _describe_repeated_slice(move, axes)
        case Shuffle():
            return _describe_shuffle(move, axes)
        case Reshape():
            return _describe_reshape(move, axes)


def _describe_flip(flip: Flip, axes: Axes) -> Description:
    return Description(
        f"actual is expected reversed along {axes.name(flip.axes)}",
        {"axes": flip.axes},
        f"actual ≈ expected{subscript(dict.fromkeys(flip.axes, '::-1'), axes.rank)}",
    )


def _describe_shift(shift: Shift, axes: Axes) -> Description:
    view = (math.prod(axes.shape),) if shift.axes is None else axes.shape
    steps_by_axis = dict(zip(shift.axes or (0,), shift.steps, strict=True))
    amount = shift.steps if len(shift.steps) > 1 else shift.steps[0]
    direction = "in flat order" if shift.axes is None else f"along {axes.name(shift.axes)}"
    statement = f"actual is expected shifted by {amount} {direction}"
    details = {"axes": shift.axes, "shifts": shift.steps, "wraps": shift.wraps}

    def format_overlap(sign: int) -> str:
        """Return the subscript of the shared part: in actual for 1, and in expected for -1."""
        entries = {
            axis: f"{sign * steps}:" if sign * steps > 0 else f":{sign * steps}"
            for axis, steps in steps_by_axis.items()
        }
        return (".ravel()" if shift.axes is None else "") + subscript(entries, len(view))

    if not shift.wraps:
        expression = f"actual{format_overlap(1)} ≈ expected{format_overlap(-1)}"
        return Description(statement, details, expression)
    statement += " with wrap-round"
    if all(2 * abs(steps) == view[axis] for axis, steps in steps_by_axis.items()):
        statement += ", so its halves are swapped"
    arguments = f"expected, {amount}"
    if shift.axes is not None:
        arguments += f", axis={shift.axes if len(shift.axes) > 1 else shift.axes[0]}"
    return Description(statement, details, f"actual ≈ np.roll({arguments})")


def _list_moved_axes(transpose: Transpose) -> list[int]:
    return [position for position, axis in enumerate(transpose.order) if position != axis]


def _format_transpose_call(transpose: Transpose) -> str:
    moved = _list_moved_axes(transpose)
    if len(moved) != 2:
        return f".transpose{transpose.order}"
    return ".T" if len(transpose.order) == 2 else f".swapaxes({moved[0]}, {moved[1]})"


def _format_transpose_phrase(transpose: Transpose, axes: Axes) -> str:
    moved = _list_moved_axes(transpose)
    return f"with {axes.name(moved)} swapped" if len(moved) == 2 else "with its axes permuted"


def _list_transpose_details(transpose: Transpose) -> dict[str, Any]:
    return {"view": transpose.view, "axes": transpose.order}


def _describe_axis_permutation(transpose: Transpose, axes: Axes) -> Description:
    call = _format_transpose_call(transpose)
    if transpose.view != axes.shape:
        statement = "expected's memory was read in another axis order"
        code = f"expected.reshape{transpose.view}{call}"
    elif transpose.result_shape != axes.shape:
        statement = "actual was written in another axis order"
        if transpose.order in _LAYOUT_NAMES:
            statement += f" ({_LAYOUT_NAMES[transpose.order]})"
        code = f"expected{call}.reshape{axes.shape}"
    else:
        statement = f"actual is expected {_format_transpose_phrase(transpose, axes)}"
        return Description(
            statement, _list_transpose_details(transpose), f"actual ≈ expected{call}"
        )
    # Here the words alone do not say which order it is.
    expression = f"actual ≈ {code}"
    summary = f"{statement}: {text.protect_spaces(expression)}"
    return Description(statement, _list_transpose_details(transpose), expression, summary=summary)


def _describe_regrouping(move: Regrouping, axes: Axes) -> Description:
    call = _format_transpose_call(move.transpose)
    return Description(
        _REGROUPINGS[move.pattern].format(move.number),
        _list_transpose_details(move.transpose),
        f"actual ≈ expected.reshape{move.transpose.view}{call}.reshape{axes.shape}",
    )


def _describe_axis_order(statement: str, axis: int, indices: str, axes: Axes) -> Description:
    expression = f"actual ≈ expected{subscript({axis: indices}, axes.rank)}"
    return Description(statement, {"axes": (axis,)}, expression)


def _describe_group_reversal(move: GroupReversal, axes: Axes) -> Description:
    slices = axes.noun(move.axis, plural=True)
    if move.group_size == 2:
        statement = f"neighbouring {slices} are swapped in pairs"
    else:
        statement = f"each group of {move.group_size} {slices} is reversed"
    indices = f"np.arange({axes.shape[move.axis]}) ^ {move.group_size - 1}"
    return _describe_axis_order(statement, move.axis, indices, axes)


def _describe_interleaving(move: Interleaving, axes: Axes) -> Description:
    length, parts = axes.shape[move.axis], move.parts
    part_length = length // parts
    if parts == 2:
        order = "interleaved where expected has them in split halves"
    elif part_length == 2:
        order = "in split halves where expected has them interleaved"
    else:
        order = (
            f"in the order of a {part_length} x {parts} grid"
            f" where expected has {parts} x {part_length}"
        )
    statement = f"the {axes.noun(move.axis, plural=True)} are {order}"
    indices = f"np.arange({length}).reshape({parts}, {part_length}).T.ravel()"
    return _describe_axis_order(statement, move.axis, indices, axes)


def _describe_slice_order(move: SliceOrder, axes: Axes) -> Description:
    def format_expression(limit: int) -> str:
        moved = subscript({move.axis: f"[{text.join_items(move.moved, limit)}]"}, axes.rank)
        origins = subscript({move.axis: f"[{text.join_items(move.origins, limit)}]"}, axes.rank)
        return f"actual{moved} ≈ expected{origins}"

    slices, expression = axes.noun(move.axis, plural=True), format_expression(_LISTED_SLICES)
    details = {
        "axes": (move.axis,),
        "moved": move.moved,
        "origins": move.origins,
        "expression": format_expression(len(move.moved)),
    }
    if move.are_copies:
        statement = f"some {slices} hold copies of other {slices}"
    elif len(move.moved) == 2 and move.origins == move.moved[::-1]:
        statement = f"{slices} {move.moved[0]} and {move.moved[1]} are swapped"
        return Description(statement, details, expression)
    else:
        statement = f"whole {slices} are in the wrong places"
    example = f"{axes.noun(move.axis)} {move.moved[0]} is expected's {move.origins[0]}"
    if len(move.moved) > 1:
        example += ", and so on"
    return Description(statement, details, expression, summary=f"{statement} ({example})")


def _describe_repeated_slice(move: RepeatedSlice, axes: Axes) -> Description:
    axis, origin = move
    if origin is None:
        slices = axes.noun(axis, plural=True)
        statement = f"all {slices} of actual are the same, while expected's vary"
        code = f"actual{subscript({axis: ':1'}, axes.rank)}"
    else:
        statement = f"every {axes.noun(axis)} of actual is a copy of {axes.noun(axis)} {origin}"
        code = f"expected{subscript({axis: f'{origin}:{origin + 1}'}, axes.rank)}"
    return Description(statement, {"axes": (axis,), "origin": origin}, f"actual ≈ {code}")


def _describe_shuffle(shuffle: Shuffle, axes: Axes) -> Description:
    block, formula = shuffle
    statement = f"actual holds expected's values in another order, {_format_block(block, axes)}"
    if formula is None:
        return Description(statement, {"extent": block})
    if isinstance(formula, Transpose):
        details = _list_transpose_details(formula)
        code = f"expected.reshape{formula.view}.transpose{formula.order}"
    else:
        details = {"xor": sorted(formula.masks.items()), "xor_constant": formula.constant}
        code = f"expected.ravel()[{_format_xor(formula, math.prod(axes.shape))}]"
    expression = f"actual ≈ {code}.reshape{axes.shape}"
    summary = f"the values are in another order: {text.protect_spaces(expression)}"
    return Description(statement, {**details, "extent": block}, expression, summary=summary)


def _format_block(block: Shape, axes: Axes) -> str:
    """Return how far values moved, given the block that none of them leaves."""
    if block == axes.shape:
        return "across the whole tensor"
    if block[-1] == axes.shape[-1] and set(block[:-1]) == {1}:
        return f"each within its own {axes.noun(axes.rank - 2)}"
    return f"each within its own block of {text.protect_spaces(' x '.join(map(str, block)))}"


def _format_xor(formula: BitXor, size: int) -> str:
    terms = [f"(i := np.arange({size}))"]
    for shift, mask in formula.masks.items():
        terms.append(f"(i {'>>' if shift >= 0 else '<<'} {abs(shift)} & {mask})")
    if formula.constant:
        terms.append(str(formula.constant))
    return " ^ ".join(terms)


def _describe_reshape(reshape: Reshape, axes: Axes) -> Description:
    transpose = reshape.transpose
    to_actual_shape = f".reshape({', '.join(map(str, axes.shape)) or '()'})"
    if transpose is None:
        change, calls = "reshaped, with the same values in the same order", to_actual_shape
    else:
        change, calls = _format_transpose_phrase(transpose, axes), _format_transpose_call(transpose)
        if transpose.view != reshape.expected_shape:
            change, calls = f"reshaped and then {change}", f".reshape{transpose.view}{calls}"
        elif transpose.result_shape != axes.shape:
            change, calls = f"{change} and then reshaped", calls + to_actual_shape
    statement, expression = f"actual is expected {change}", f"actual ≈ expected{calls}"
    summary = f"{statement}: {text.protect_spaces(expression)}"
    return Description(statement, {}, expression, summary=summary)
