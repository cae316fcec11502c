"""The text that the plugin adds to one failure."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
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

_EAGER_PACKAGES = ("numpy", "ml_dtypes", "torch", "jaxlib")  # Their tensors hold their values.
_DEFAULT_KEYWORDS: dict[str, Any] = {"rule": None, "rtol": None, "atol": None, "equal_nan": False}


def explain(
    call: FailedCall, test_id: str, dump_folder: Path | None, print_options: Mapping[str, Any]
) -> str:
    """Return the text to add to a failed test's output, or "" if there is nothing to add.

    It has the comparison's report, unless the assertion already gave one. With `dump_folder`, both
    sides are saved there, and the text says where.
    """
    sides, paragraphs = (call.actual, call.expected), []
    if not call.has_report:
        if not all(map(_is_safe_to_read, sides)):
            return ""
        sides = _broadcast_as_called(call)
        comparison = compare(*sides, **call.keywords)
        if comparison.ok:  # It failed on something that we do not judge, such as the device.
            return ""
        paragraphs.append(comparison.format(color=False, **print_options))
    if dump_folder is not None:
        try:
            paragraphs.append(_save_and_describe(dump_folder, test_id, sides, call))
        except Exception as error:  # The report is worth having all the same.
            paragraphs.append(f"Not saved: {error}")
    return "\n\n".join(paragraphs)


def _save_and_describe(folder: Path, test_id: str, sides: tuple[Any, Any], call: FailedCall) -> str:
    """Save both sides, and return a note with the command that judges them as the test did."""
    options = CompareOptions.from_arguments(**(_DEFAULT_KEYWORDS | call.keywords))
    tensor_pair = PairedTree.of(*sides, options, call.ignore).tensor_pairs.get(None)
    if tensor_pair is not None:
        # A Python list has no dtype, but its dump will. So fix the rule that was chosen for it,
        # and check the dtypes only if the test did.
        sides = tensor_pair.actual, tensor_pair.expected
        check_dtype = tensor_pair.dtypes_differ or sides[0].dtype == sides[1].dtype
        options = options._replace(rule=tensor_pair.rule, check_dtype=check_dtype)
    paths = save_failure(folder, test_id, *sides)
    if _dumps_pass(paths, options, call.ignore):
        folder = paths[0].parent
        return f"Both sides are saved in {folder}, but what differs is not in their tensors."

    rule_flags = [] if options.rule is None else options.rule._flags()
    caveat = ""
    if rule_flags is None:
        rule_flags, caveat = [], f", by the default rule ({options.rule!r} has no flags)"
    command = ["tensorprint", "diff", *map(str, paths), *rule_flags, *_list_other_flags(options)]
    command += [f"--ignore={glob}" for glob in call.ignore]
    return f"Both sides are saved. To look again{caveat}:\n  {shlex.join(command)}"


def _dumps_pass(paths: Sequence[Path], options: CompareOptions, ignore: Sequence[str]) -> bool:
    """Return whether `tensorprint diff` would find no difference between the two dumps."""
    contents = [open_path(path, RawOptions()) for path in paths]
    paired = PairedTree.of_paired(pair_files(contents, paths, (), (), ignore), options)
    return paired.examine(diagnose=False).ok


def _list_other_flags(options: CompareOptions) -> list[str]:
    """Return the flags of `tensorprint diff` for all options but the rule."""
    flags = []
    if options.equal_nan:
        flags.append("--equal-nan")
    if not options.check_dtype:
        flags.append("--ignore-dtype")
    if options.outliers:
        flags.append(f"--outliers={options.outliers}")
    return flags


def _is_safe_to_read(value: object) -> bool:
    """Return whether reading a value runs no code of the user's, as a lazy array's would."""
    module = type(value).__module__
    if module in ("builtins", "collections") or isinstance(value, tuple):
        if isinstance(value, str | None) or trees.is_literal(value):
            return True
        if isinstance(value, dict):
            return all(map(_is_safe_to_read, value.values()))
        return isinstance(value, list | tuple) and all(map(_is_safe_to_read, value))
    if module.partition(".")[0] not in _EAGER_PACKAGES:
        return False
    return is_tensor(value) or isinstance(value, np.generic)


def _broadcast_as_called(call: FailedCall) -> tuple[Any, Any]:
    """Return the two sides as the function that failed saw them: broadcast, and masked alike."""
    if call.broadcasts == "never":
        return call.actual, call.expected
    torch = sys.modules.get("torch")
    if torch and isinstance(call.actual, torch.Tensor) and isinstance(call.expected, torch.Tensor):
        actual, expected = torch.broadcast_tensors(call.actual, call.expected)
        return actual, expected

    actual, expected = np.asanyarray(call.actual), np.asanyarray(call.expected)
    if call.broadcasts == "always" or actual.ndim == 0 or expected.ndim == 0:
        shape = np.broadcast_shapes(actual.shape, expected.shape)
        if actual.shape != shape:
            actual = np.broadcast_to(actual, shape)
        if expected.shape != shape:
            expected = np.broadcast_to(expected, shape)
    if actual.shape == expected.shape and (np.ma.is_masked(actual) or np.ma.is_masked(expected)):
        # NumPy's assertions skip an element that is masked on either side.
        mask = np.ma.getmaskarray(actual) | np.ma.getmaskarray(expected)
        actual = np.ma.MaskedArray(np.asarray(actual), mask)
        expected = np.ma.MaskedArray(np.asarray(expected), mask)
    return actual, expected
