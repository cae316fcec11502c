"""`check_result`, which checks a TOSA test's result file as Arm's result checker does.

`ref` is the reference's result, `imp` that of the implementation under test, and `bnd` the file of
per-element bounds that some modes need. An `ofm` (output feature map) is an output of the test.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.api.calls import ignore_caller_settings
from tensorprint.api.compare import compare
from tensorprint.api.paired_tree import PairedTree
from tensorprint.api.results import Comparison
from tensorprint.comparison.options import CompareOptions, TensorPair, prepare
from tensorprint.dtypes import Array
from tensorprint.errors import (
    BadValueError,
    MissingFileError,
    TensorPrintError,
    did_you_mean,
    first_line,
)
from tensorprint.formatting.text import escape_unprintable
from tensorprint.sources.readers.files import wrap_read_errors
from tensorprint.sources.views import Computed, Stretched
from tensorprint.tosa import files, plain, settings
from tensorprint.tosa.rule import Compliance
from tensorprint.tosa.settings import Settings

PathLike: TypeAlias = "str | os.PathLike[str]"


class Status(enum.IntEnum):
    """The exit statuses of Arm's result checker."""

    PASS = 0
    MISSING_FILE = 1
    INCORRECT_FORMAT = 2
    MISMATCH = 3
    INTERNAL_ERROR = 4


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """What `check_result` found. `comparison` is None if no values were compared."""

    status: Status
    message: str
    comparison: Comparison | None = None


@ignore_caller_settings
def check_result(
    ref_path: PathLike,
    imp_path: PathLike,
    *,
    fp_tolerance: float = 1e-3,
    test_path: PathLike | None = None,
    bnd_result_path: PathLike | None = None,
    ofm_name: str | None = None,
    verify_lib_path: PathLike | None = None,
    verify_path: PathLike | None = None,
    quantize_tolerance: int = 0,
    bf16: bool = False,
) -> CheckResult:
    """Check a result file as `tensorprint check` does. Trouble is a status, not an exception.

    `verify_lib_path` and `verify_path` are accepted for existing scripts, and not needed.

    >>> np.save("ref.npy", np.int8([1, 2]))
    >>> np.save("imp.npy", np.int8([1, 3]))
    >>> check_result("ref.npy", "imp.npy", quantize_tolerance=1).status
    <Status.PASS: 0>
    """
    try:
        test = None if test_path is None else _Test(Path(test_path), ofm_name)
        if test is not None and test.entries is not None:
            comparison, note = test.check(ref_path, imp_path, bnd_result_path)
        else:
            comparison, note = plain.check(
                Path(ref_path), Path(imp_path), fp_tolerance, quantize_tolerance, bf16
            )
        status = Status.PASS if comparison.ok else Status.MISMATCH
        report = comparison.format(color=False)
        lines = [
            f"{status.name}: {escape_unprintable(os.fspath(imp_path))}",
            note,
            report.partition("\n")[0] if comparison.ok else report,
        ]
        return CheckResult(status, "\n".join(filter(None, lines)), comparison)
    except files.NonCompliantFileError as error:
        return CheckResult(Status.MISMATCH, escape_unprintable(f"MISMATCH: {error}"))
    except MissingFileError as error:
        return CheckResult(Status.MISSING_FILE, escape_unprintable(str(error)))
    except TensorPrintError as error:
        return CheckResult(Status.INCORRECT_FORMAT, escape_unprintable(str(error)))
    except Exception as error:
        return CheckResult(
            Status.INTERNAL_ERROR,
            escape_unprintable(f"internal error: {type(error).__name__}: {first_line(error)}"),
        )


class _Test:
    """A test's desc.json, and the one of its outputs that is being checked.

    `entries` holds the compliance settings by output name, or None if the test has none.
    """

    def __init__(self, folder: Path, ofm_name: str | None) -> None:
        self._path = folder / "desc.json"
        if not self._path.is_file():
            raise MissingFileError(
                f"{self._path}: no such file"
                if folder.is_dir()
                else f"{folder}: no such test folder"
            )
        with wrap_read_errors(self._path, "read as JSON"):
            desc = json.loads(self._path.read_bytes())
        self.entries = self._find_object(desc, "meta", "compliance")
        if self.entries is not None:
            self.entries = self._find_object(desc, "meta", "compliance", "tensors") or {}
        names = desc.get("ofm_name")
        if (
            not isinstance(names, list)
            or not names
            or not all(isinstance(name, str) for name in names)
        ):
            raise BadValueError(
                f"{self._path}: ofm_name must be a list of the outputs' names, not {names!r}"
            )
        if ofm_name is None and len(names) > 1:
            raise MissingFileError(
                f"the test has several outputs; choose one of {', '.join(names)} with --ofm-name"
            )
        self._name: str = names[0] if ofm_name is None else ofm_name

    def check(self, ref: PathLike, imp: PathLike, bnd: PathLike | None) -> tuple[Comparison, str]:
        """Return the comparison of the output's files, and a note if the test is an older one."""
        output = self._parse_settings(self._name)
        bounds = None
        if output.needs_bounds:
            if bnd is None:
                raise MissingFileError(
                    f"mode {output.mode} needs the bounds file; give it with --bnd-result-path"
                )
            bounds = files.open_reference(Path(bnd), output)
        rule = Compliance(self.entries[self._name], bounds)
        if output.scale_name is None:
            result = files.open_result(Path(imp), output)
            comparison = compare(result, files.open_reference(Path(ref), output), rule)
        else:
            paths = _split_data_and_scale(ref), _split_data_and_scale(imp)
            comparison = self._check_block_scaled(output, output.scale_name, rule, *paths)
        if signs := ", ".join(output.signs_of_older_test):
            return comparison, f"This is an older test ({signs}), judged by the older rules."
        return comparison, ""

    def _check_block_scaled(
        self, output: Settings, scale_name: str, rule: Compliance, ref: list[Path], imp: list[Path]
    ) -> Comparison:
        """Compare an output whose blocks of elements each share a scale, and compare the scales.

        `ref` and `imp` each hold the path of the data and then that of the scales. The reference's
        data is first converted to the scales that the implementation chose.
        """
        scale = self._parse_settings(scale_name)
        assert output.shape is not None and output.block_size is not None
        if scale.shape != (*output.shape[:-1], output.shape[-1] // output.block_size):
            raise BadValueError(
                f"{self._where(scale_name)}.shape does not give one scale for each block"
            )
        result, reference = files.open_result(imp[0], output), files.open_reference(ref[0], output)
        scales = (files.open_result(imp[1], scale), files.open_reference(ref[1], scale))
        if output.mode == "EXACT":  # The verifier ignores the scales' values here.
            return compare(result, reference, rule)
        block = (*[1] * len(output.shape[:-1]), output.block_size)
        stretched = (Stretched(source, output.shape, block) for source in scales)
        rescaled = Computed(_rescale, np.dtype(np.float64), reference, *stretched)
        tensor_pairs: dict[str | None, TensorPair] = {
            scale_name: prepare(*scales, CompareOptions(Compliance(self.entries[scale_name]))),
            self._name: prepare(result, rescaled, CompareOptions(rule)),
        }
        return Comparison._of(PairedTree(tensor_pairs).examine(diagnose=True))

    def _parse_settings(self, name: str) -> Settings:
        if name not in self.entries:
            raise BadValueError(f"{self._where(name)} is missing{did_you_mean(name, self.entries)}")
        return settings.parse(self.entries[name], self._where(name))

    def _where(self, name: str) -> str:
        return f"{self._path}: meta.compliance.tensors.{name}"

    def _find_object(self, node: Any, *keys: str) -> Any:
        """Return the JSON object at a path of keys, or None if a key is absent."""
        self._check_is_object(node, ())
        for depth, key in enumerate(keys, 1):
            if key not in node:
                return None
            node = node[key]
            self._check_is_object(node, keys[:depth])
        return node

    def _check_is_object(self, node: Any, keys: tuple[str, ...]) -> None:
        if not isinstance(node, dict):
            raise BadValueError(
                f"{self._path}: {trees.path(keys)} must be an object, not {str(node)[:40]}"
            )


def _split_data_and_scale(given: PathLike) -> list[Path]:
    paths = os.fspath(given).split(",")
    if len(paths) != 2:
        raise MissingFileError(
            f"this output is block-scaled, so give data.npy,scale.npy in place of {given}"
        )
    return list(map(Path, paths))


def _rescale(reference: Array, result_scale: Array, reference_scale: Array) -> Array:
    """Return what the reference would be under the scale that the implementation chose."""
    with np.errstate(all="ignore"):
        rescaled: Array = reference_scale * reference / dtypes.widen(result_scale)
    return rescaled
