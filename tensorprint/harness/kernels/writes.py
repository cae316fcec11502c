"""Finding the arguments that the reference writes to, and poisoning their old contents.

Poison is a value that no right result holds, NaN if the dtype has it. It goes into the elements that
the reference overwrites without reading. A kernel that skips such an element, or adds to it, fails.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, to_float64
from tensorprint.harness import memory
from tensorprint.harness.kernels.calling import name_outputs
from tensorprint.harness.kernels.under_test import (
    Arrays,
    CannotRunError,
    KernelUnderTest,
    call_without_warnings,
)
from tensorprint.harness.tensors import are_equal, mask_unequal, to_host


def find_written_inputs(under_test: KernelUnderTest) -> tuple[KernelUnderTest, Arrays]:
    """Run the reference once, in its own dtypes, to see which inputs it changes.

    Return `under_test` with `written` filled in, and the outputs of that run.
    """
    copies = memory.GuardedCopies(under_test.tensors).tensors
    arguments = memory.substitute_tensors(under_test.arguments, under_test.tensors, copies)
    versions = {name: _get_version(tensor) for name, tensor in copies.items()}
    returned = call_without_warnings(under_test.reference, arguments)
    inputs_after = memory.collect_tensors(arguments, objects=True)
    returned_leaves = list(name_outputs(returned, under_test.arguments).values())
    aliased_inputs = under_test.aliased_inputs

    def was_written(name: str) -> bool:
        # torch's version counter shows even a write of the values that were already there. But it
        # cannot say which of several views of the same memory was written.
        if name not in aliased_inputs and _get_version(copies[name]) != versions[name]:
            return True
        if name not in inputs_after or _is_deleted(inputs_after[name]):
            return False
        return not are_equal(to_host(inputs_after[name]), under_test.arrays[name])

    written = [
        name for name in under_test.arrays if name in under_test.written or was_written(name)
    ]
    if not written and _are_all_among(returned_leaves, inputs_after.values()):
        written = _find_writes_on_other_values(under_test)
    written_tensors = [inputs_after.get(name) for name in written]
    returns_nothing = bool(written) and _are_all_among(returned_leaves, written_tensors)
    under_test = dataclasses.replace(
        under_test, written=tuple(written), returns_nothing=returns_nothing
    )
    problems = under_test.find_forbidden_changes(under_test.reference, arguments)
    if problems:
        raise CannotRunError("it changed an input that is no tensor", problems[0])
    return under_test, under_test.read_outputs(returned, arguments)


def poison_output_buffers(under_test: KernelUnderTest, native: Arrays) -> KernelUnderTest:
    """Return `under_test` with poison in the elements that the reference overwrites unread."""
    changes: Arrays = {}
    masks: dict[str, Array] = {}
    for name in under_test.written:
        before = under_test.arrays[name]
        after = native.get(name)
        if after is None or after.shape != before.shape or name in under_test.aliased_inputs:
            continue
        mask = _find_overwritten_elements(under_test, name, native)
        if mask is not None:
            changes[name] = np.where(mask, _make_poison(after), before)
            masks[name] = mask
    if changes:
        under_test = under_test.with_changes(changes)
    return dataclasses.replace(under_test, poisoned=masks)


def _find_overwritten_elements(
    under_test: KernelUnderTest, name: str, native: Arrays
) -> Array | None:
    """Return a mask of the elements of an input that the reference overwrites without reading them.

    It poisons some candidates and runs the reference again. If any poison spreads, it gives up on
    those candidates. Return None if no candidates work.
    """
    before, after = under_test.arrays[name], native[name]
    poison = _make_poison(after)
    was_changed = mask_unequal(after, before)
    # Try the whole buffer first. If the reference reads a part, as of a cache, try what it changed.
    candidate_masks = [np.ones(before.shape, bool)]
    if not was_changed.all():
        candidate_masks.append(was_changed)
    for is_candidate in candidate_masks:
        try:
            rerun = under_test.run_native({name: np.where(is_candidate, poison, before)})
        except CannotRunError:
            continue
        is_overwritten = is_candidate & ~mask_unequal(rerun[name], after)
        is_untouched = ~was_changed & ~mask_unequal(rerun[name], poison)
        if (
            is_overwritten.any()
            and (is_overwritten | is_untouched | ~is_candidate).all()
            and all(are_equal(rerun[other], native[other]) for other in native if other != name)
        ):
            return np.asarray(is_overwritten)
    return None


def _make_poison(result: Array) -> Array:
    """Return an array of the same dtype that differs from `result` in every element."""
    fmt = dtypes.info(result.dtype).format
    if fmt is not None and fmt.nan_codes != "none":
        return np.full(result.shape, np.nan).astype(result.dtype)
    # Use only 0 and 1, which are in range for any index or code.
    return np.asarray(result == 0).astype(result.dtype)


def _find_writes_on_other_values(under_test: KernelUnderTest) -> list[str]:
    """Return the inputs that the reference writes to once all float inputs have other values.

    A reference that seems to do nothing may have written the result that its buffer already held.
    """
    rng = np.random.default_rng(0)
    changes = {
        name: to_float64(values) * rng.uniform(0.5, 1) + rng.uniform(0, 0.25)
        for name, values in under_test.float_arrays.items()
    }
    # Marking every input as written makes the run return them all.
    returning_inputs = dataclasses.replace(
        under_test, written=tuple(under_test.arrays), returns_nothing=True
    )
    try:
        before = under_test.with_changes(changes).arrays
        after = returning_inputs.run_native(changes)
    except CannotRunError:
        return []
    return [name for name in after if name in before and not are_equal(after[name], before[name])]


def _are_all_among(objects: Iterable[Any], candidates: Iterable[Any]) -> bool:
    """Return whether each of `objects` is, by identity, one of `candidates`."""
    return set(map(id, objects)) <= set(map(id, candidates))


def _get_version(tensor: object) -> int:
    """Return torch's count of the writes to a tensor, or 0 if it has none."""
    with suppress(AttributeError, RuntimeError):  # A tensor made in inference mode raises.
        return int(tensor._version)  # type: ignore[attr-defined]
    return 0


def _is_deleted(tensor: object) -> bool:
    """Return whether this is a JAX array that was donated to a call."""
    is_deleted = getattr(tensor, "is_deleted", None)
    return is_deleted is not None and bool(is_deleted())
