"""The text that the plugin adds to one failure."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import trees
from tensorprint.api.compare import compare
from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.names import pair_files
from tensorprint.comparison.options import CompareOptions
from tensorprint.pytest_plugin.calls import FailedCall
from tensorprint.pytest_plugin.dumps import save_failure
from tensorprint.sources.readers.opening import RawOptions, open_path
from tensorprint.sources.resolve import is_tensor


def explain(call: FailedCall, test_id: str, dump_folder: Path | None) -> str:
    sides, parts = (call.actual, call.expected), []
    if not call.has_report:
        if not all(map(_is_inert, sides)):
            return ""
        sides = _as_compared(call)
        comparison = compare(*sides, **call.compare_options)
        if comparison.ok:  # It failed on something that we do not judge, such as the device.
            return ""
        parts.append(comparison.format(color=False))
    if dump_folder is not None:
        try:
            parts.append(_saved(dump_folder, test_id, sides, call.compare_options))
        except Exception as error:  # The report is worth having all the same.
            parts.append(f"Not saved: {error}")
    return "\n\n".join(parts)


def _saved(folder: Path, test_id: str, sides: tuple[Any, Any], keywords: dict[str, Any]) -> str:
    """Save both sides, and give the command that judges them as the test did."""
    compare_options = CompareOptions.checked(
        **{"rule": None, "rtol": None, "atol": None, "equal_nan": False, **keywords}
    )
    # A Python list has no dtype of its own, but its dump will.
    if (tensor_pair := PairedTree.of(*sides, compare_options).tensor_pairs.get(None)) is not None:
        sides = tensor_pair.actual, tensor_pair.expected
        check_dtype = (
            tensor_pair.dtypes_differ or tensor_pair.actual.dtype == tensor_pair.expected.dtype
        )
        compare_options = compare_options._replace(rule=tensor_pair.rule, check_dtype=check_dtype)
    paths = save_failure(folder, test_id, *sides)
    dumped = [open_path(path, RawOptions()) for path in paths]
    if (
        PairedTree.of_paired(pair_files(dumped, paths, (), ()), compare_options)
        .examined(diagnose=False)
        .ok
    ):
        return (
            f"Both sides are saved in {paths[0].parent}, but what differs is not in their tensors."
        )
    rule_flags = [] if compare_options.rule is None else compare_options.rule._flags()
    command = shlex.join(
        ["tensorprint", "diff", *map(str, paths), *(rule_flags or ()), *_flags(compare_options)]
    )
    caveat = (
        f", by the default rule ({compare_options.rule!r} has no flags)"
        if rule_flags is None
        else ""
    )
    return f"Both sides are saved. To look again{caveat}:\n  {command}"


def _is_inert(value: object) -> bool:
    """Whether reading it runs no code of the user's, as a lazy array or a container might."""
    if type(value).__module__ in ("builtins", "collections") or isinstance(value, tuple):
        if isinstance(value, dict | list | tuple) and not trees.is_literal(value):
            return all(map(_is_inert, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str | None) or trees.is_literal(value)
    return type(value).__module__.partition(".")[0] in (
        "numpy",
        "ml_dtypes",
        "torch",
        "jaxlib",
    ) and (is_tensor(value) or isinstance(value, np.generic))


def _as_compared(call: FailedCall) -> tuple[Any, Any]:
    """The two sides as the function that failed saw them."""
    sides = [call.actual, call.expected]
    if call.broadcasts == "never":
        return sides[0], sides[1]
    torch = sys.modules.get("torch")
    if torch and all(isinstance(side, torch.Tensor) for side in sides):
        left, right = torch.broadcast_tensors(*sides)
        return left, right
    left, right = map(np.asanyarray, sides)
    if left.shape != right.shape and (call.broadcasts == "always" or 0 in (left.ndim, right.ndim)):
        shape = np.broadcast_shapes(left.shape, right.shape)
        left, right = (
            side if side.shape == shape else np.broadcast_to(side, shape) for side in (left, right)
        )
    if left.shape == right.shape and (np.ma.is_masked(left) or np.ma.is_masked(right)):
        either = np.ma.getmaskarray(left) | np.ma.getmaskarray(right)  # NumPy passes over those.
        left, right = (np.ma.MaskedArray(np.asarray(side), either) for side in (left, right))
    return left, right


def _flags(compare_options: CompareOptions) -> list[str]:
    switches = {
        "--equal-nan": compare_options.equal_nan,
        "--ignore-dtype": not compare_options.check_dtype,
        f"--outliers={compare_options.outliers}": compare_options.outliers,
    }
    return [flag for flag, is_on in switches.items() if is_on]
