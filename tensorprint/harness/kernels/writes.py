"""Finding the arguments that the reference writes to, and poisoning what it does not read of them."""

from __future__ import annotations

import dataclasses
from contextlib import suppress

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness import memory
from tensorprint.harness.kernels.calling import name_outputs
from tensorprint.harness.kernels.under_test import (
    CannotRunError,
    KernelUnderTest,
    Values,
    call_quietly,
)
from tensorprint.harness.tensors import differing, to_float64, to_host


def find_writes(under_test: KernelUnderTest) -> tuple[KernelUnderTest, Values]:
    """With `written` filled in, and the reference's outputs in the inputs' own types."""
    copies = memory.Copies(under_test.originals).tensors
    arguments = memory.substitute_tensors(under_test.given, under_test.originals, copies)
    # torch counts writes, so it shows even one of the values that were there already.
    versions = {name: _version(tensor) for name, tensor in copies.items()}
    returned = call_quietly(under_test.reference, arguments)
    after = memory.collect_tensors(arguments, objects=True)
    outputs = list(name_outputs(returned, under_test.given).values())
    shared = {name for group in under_test.aliases for name in group}
    written = [
        name
        for name, before in under_test.tensors.items()
        if name in under_test.written
        or (name not in shared and _version(copies[name]) != versions[name])
        or (
            name in after
            and not _is_deleted(after[name])
            and _differs(to_host(after[name]), before)
        )
    ]
    if not written and all(any(x is y for y in after.values()) for x in outputs):
        written = _written_on_other_values(under_test)
    returns_nothing = bool(written) and all(
        any(x is after.get(name) for name in written) for x in outputs
    )
    under_test = dataclasses.replace(
        under_test, written=tuple(written), returns_nothing=returns_nothing
    )
    for problem in under_test.forbidden_changes(under_test.reference, arguments):
        raise CannotRunError("it changed an input that is no tensor", problem)
    return under_test, under_test.read_outputs(returned, arguments)


def poison(under_test: KernelUnderTest, stored: Values) -> KernelUnderTest:
    """Put NaN in the elements that the reference overwrites without reading them.

    An element that the kernel leaves unwritten, or adds to, then shows.
    """
    changes: Values = {}
    masks: dict[str, Array] = {}
    shared = {name for group in under_test.aliases for name in group}
    for name in under_test.written:
        before, result = under_test.tensors[name], stored.get(name)
        if result is None or result.shape != before.shape or name in shared:
            continue
        spoilt, changed = _poison_for(result), differing(result, before)
        # First all of it. If the reference reads some, as of a cache, then what it changed.
        for tried in [np.ones(before.shape, bool)] + ([] if changed.all() else [changed]):
            with suppress(CannotRunError):
                again = under_test.run_reference({name: np.where(tried, spoilt, before)})
                mask = tried & ~differing(again[name], result)
                untouched = ~changed & ~differing(again[name], spoilt)
                others = (not _differs(again[n], x) for n, x in stored.items() if n != name)
                if mask.any() and (mask | untouched | ~tried).all() and all(others):
                    changes[name], masks[name] = np.where(mask, spoilt, before), mask
                    break
    if not changes:
        return dataclasses.replace(under_test, poisoned={})
    return dataclasses.replace(under_test.with_inputs(changes), poisoned=masks)


def _poison_for(result: Array) -> Array:
    fmt = dtypes.info(result.dtype).format
    if fmt is not None and fmt.nan_codes != "none":
        return np.full(result.shape, np.nan).astype(result.dtype)
    # 0 and 1 are in range for any index or code.
    return np.asarray(result == 0).astype(result.dtype)


def _written_on_other_values(under_test: KernelUnderTest) -> list[str]:
    """For a reference that seems to do nothing: its buffer may hold the right result already."""
    random = np.random.default_rng(0)
    changes = {
        name: to_float64(under_test.tensors[name]) * random.uniform(0.5, 1)
        + random.uniform(0, 0.25)
        for name in under_test.floats
    }
    watching = dataclasses.replace(
        under_test, written=tuple(under_test.tensors), returns_nothing=True
    )
    with suppress(CannotRunError):
        before = under_test.with_inputs(changes).tensors
        return [
            n
            for n, x in watching.run_reference(changes).items()
            if n in before and _differs(x, before[n])
        ]
    return []


def _differs(left: Array, right: Array) -> bool:
    return left.shape != right.shape or bool(differing(left, right).any())


def _version(tensor: object) -> int:
    with suppress(AttributeError, RuntimeError):  # A tensor made in inference mode has none.
        return int(tensor._version)  # type: ignore[attr-defined]
    return 0


def _is_deleted(tensor: object) -> bool:
    """A JAX array that was donated is gone, but not changed."""
    return bool(getattr(tensor, "is_deleted", bool)())
