"""`run_model`, which compares an optimising backend with a model format's reference interpreter."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Rule
from tensorprint.dtypes import Array
from tensorprint.errors import BadTypeError, BadValueError, MissingFileError, did_you_mean
from tensorprint.formatting import text
from tensorprint.harness import onnx_model, stablehlo_model
from tensorprint.harness.inputs import fake_inputs, materialize_inputs
from tensorprint.harness.model import Input, Model
from tensorprint.harness.result import RunResult
from tensorprint.harness.runner import Side, run_sides
from tensorprint.harness.specs import TensorSpec, check_specs
from tensorprint.reports.harness.runs import Run, describe_backend
from tensorprint.reports.harness.specs import describe_faults
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import wrap_read_errors
from tensorprint.sources.resolve import as_source

_DEFAULT_LENGTH = 2  # of a symbolic axis; a length of 1 would hide wrong broadcasting


class Feeds(NamedTuple):
    """The arrays that a model is run on."""

    values: dict[str, Array]
    assumed_sizes: dict[str, int]  # the symbolic lengths that the user did not set
    unused: tuple[str, ...] = ()  # the user's inputs that the model does not take


def run_model(
    model: Any,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    rule: Rule | None = None,
    *,
    optimize: bool = True,
    reference_preprocessor: Callable[[Any], Any] | None = None,
    seed: int = 0,
) -> RunResult:
    """Run ONNX on ONNX Runtime, or StableHLO on XLA, against the format's reference interpreter.

    `model` is a path, an `onnx.ModelProto` or StableHLO text. `reference_preprocessor` is given a
    copy of the ModelProto, or the text, and returns what the reference side is to run.
    """
    tested = open_model(model)
    reference = tested
    if reference_preprocessor is not None:
        reference = tested.apply_preprocessor(reference_preprocessor)
        if reference.signature != tested.signature:
            raise BadValueError(
                "reference_preprocessor changed the model's signature,"
                f" from {tested.signature} to {reference.signature}"
            )
    compare_options = CompareOptions.from_arguments(rule, None, None, equal_nan=True)
    feeds = make_feeds(tested, inputs, {}, seed)
    return run_both(tested, reference, feeds, compare_options, optimize, seed)


def open_model(model: Any) -> Model:
    """Return the `Model` for a path, an `onnx.ModelProto` or StableHLO text."""
    if type(model).__name__ == "ModelProto":
        return onnx_model.OnnxModel(model)
    if isinstance(model, str) and "{" in model and "func" in model:
        return stablehlo_model.StableHloModel(model, "the StableHLO text")
    if not isinstance(model, str | os.PathLike):
        raise BadTypeError(
            f"a model is a path, an onnx.ModelProto or StableHLO text, not {type(model).__name__}"
        )
    path = Path(model)
    if not os.path.isfile(path):  # Unlike Path.is_file, this accepts a name that is too long.
        raise MissingFileError(f"{text.shorten(str(path), 200)}: no such model file")
    if path.suffix.lower() == ".onnx":
        return onnx_model.load(path)
    if path.suffix.lower() not in (".mlir", ".stablehlo", ".txt"):
        raise BadValueError(
            f"{path} is not named as a model; use .onnx, or .mlir for StableHLO text"
        )
    with wrap_read_errors(path, "read as text"):
        return stablehlo_model.StableHloModel(path.read_text("utf-8-sig"), str(path))


def run_both(
    model: Model,
    reference: Model,
    feeds: Feeds,
    compare_options: CompareOptions,
    optimize: bool,
    seed: int,
) -> RunResult:
    """Run `model` on its backend and `reference` on its interpreter, and compare the outputs."""
    backend, interpreter = make_model_sides(model, reference, optimize)
    trials, record = run_sides(backend, interpreter, feeds.values, compare_options)
    names = name_model_sides(model, reference, optimize)
    run = Run(
        names, seed, trials, record, assumed_sizes=feeds.assumed_sizes, unused_inputs=feeds.unused
    )
    return RunResult._of(run)


def make_model_sides(model: Model, reference: Model, optimize: bool) -> tuple[Side, Side]:
    """Return the two sides of the comparison: the backend, and then the interpreter."""

    @np.errstate(all="ignore")
    def run_backend(values: Mapping[str, Array]) -> dict[str, Any]:
        return model.run_backend(values, optimize)

    @np.errstate(all="ignore")
    def run_interpreter(values: Mapping[str, Array]) -> dict[str, Any]:
        return reference.run_reference(values)

    return Side(model.backend, run_backend), Side(reference.interpreter, run_interpreter)


def name_model_sides(model: Model, reference: Model, optimize: bool) -> tuple[str, str]:
    """Return the names of the two sides for the heading of the report."""
    return describe_backend(model.backend, optimize), reference.interpreter


def make_feeds(model: Model, inputs: Any, dims: Mapping[str, int], seed: int) -> Feeds:
    """Return the user's `inputs` after checking them against the model, or random ones if None.

    `dims` gives the lengths of symbolic axes.
    """
    symbols = _list_symbolic_lengths(_list_required_inputs(model))
    for name in dims:
        if name not in symbols:
            hint = did_you_mean(name, symbols) or f"; it has {symbols}"
            raise BadValueError(f"the model has no symbolic size {name!r}{hint}")
    if inputs is not None:
        return _read_given_feeds(model, inputs, dims, seed)
    assumed_sizes = {name: _DEFAULT_LENGTH for name in symbols if name not in dims}
    return Feeds(_draw_random_feeds(model, dims, seed), assumed_sizes)


def _list_required_inputs(model: Model) -> list[Input]:
    return [declared for declared in model.inputs if not declared.is_optional]


def _list_symbolic_lengths(inputs: Sequence[Input]) -> list[str]:
    """Return the names of the inputs' symbolic lengths, each once, in order of appearance."""
    lengths = [length for declared in inputs for length in declared.shape or ()]
    return list(dict.fromkeys(length for length in lengths if isinstance(length, str)))


def _draw_random_feeds(model: Model, dims: Mapping[str, int], seed: int) -> dict[str, Array]:
    required = _list_required_inputs(model)
    for declared in required:
        if declared.shape is None:
            raise BadValueError(f"the model gives no shape for {declared.name!r}; pass the inputs")
    feeds = fake_inputs([_make_spec(declared, dims) for declared in required], seed)
    for name, values in feeds.items():
        if dtypes.info(values.dtype).kind == "int" and values.itemsize >= 4:
            # Wide integers are mostly indices and masks, for which 0 and 1 are safe.
            feeds[name] = np.asarray(values & 1)
    return feeds


def _read_given_feeds(model: Model, inputs: Any, dims: Mapping[str, int], seed: int) -> Feeds:
    """Return the user's inputs as contiguous arrays, or raise if they do not fit the model."""
    sources = {
        name: _open_feed(name, tensor)
        for name, tensor in _name_given_inputs(model, inputs, seed).items()
    }
    lengths = dict(dims)
    used = []
    for declared in model.inputs:
        if declared.name in sources:
            given_shape = sources[declared.name].shape
            if declared.shape is None:
                declared = declared._replace(shape=given_shape)
            # The first input with a symbolic length sets that length for the others.
            for symbol, length in zip(declared.shape or (), given_shape, strict=False):
                if isinstance(symbol, str):
                    lengths.setdefault(symbol, length)
        if declared.name in sources or not declared.is_optional:
            used.append(declared)
    check = check_specs(sources, [_make_spec(declared, lengths) for declared in used])
    if not check.ok:
        raise BadValueError(f"the inputs do not fit the model: {describe_faults(check._rows)}")
    values = {
        declared.name: np.array(sources[declared.name].read_whole(), order="C") for declared in used
    }
    return Feeds(values, {}, check.unused)


def _name_given_inputs(model: Model, inputs: Any, seed: int) -> dict[str, Any]:
    """Return the user's inputs by name. A list without the model's names is matched by position."""
    given = materialize_inputs(inputs, seed)
    required_names = [declared.name for declared in _list_required_inputs(model)]
    if isinstance(inputs, Mapping) or any(name in given for name in required_names):
        return given
    if len(given) != len(required_names):
        takes = text.format_count_of(len(required_names), "input")
        raise BadValueError(f"the model takes {takes}, and {len(given)} were given")
    return dict(zip(required_names, given.values(), strict=True))


def _open_feed(name: str, tensor: Any) -> Source:
    source = as_source(tensor).with_values(f"input {name!r}")
    if source.dtype.kind in "UT":  # Models declare strings with the dtype `object`.
        return ArraySource(source.read_whole().astype(object))
    return source


def _make_spec(declared: Input, lengths: Mapping[str, int]) -> TensorSpec:
    """Return the spec of an input, with a number in place of each symbolic length."""
    shape = [
        lengths.get(length, _DEFAULT_LENGTH) if isinstance(length, str) else length
        for length in declared.shape or ()
    ]
    return TensorSpec(declared.name, declared.dtype, shape)
