"""`run_model`: a model on an optimising backend, against its format's reference interpreter."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Rule
from tensorprint.dtypes import Array, info
from tensorprint.errors import BadTypeError, BadValueError, MissingFileError, did_you_mean
from tensorprint.formatting import text
from tensorprint.harness import onnx_model, stablehlo_model
from tensorprint.harness.inputs import fake_inputs, materialize_inputs
from tensorprint.harness.model import Input, Model
from tensorprint.harness.result import RunResult
from tensorprint.harness.runner import Side, run_sides
from tensorprint.harness.specs import TensorSpec, check_specs
from tensorprint.reports.harness.runs import Run
from tensorprint.reports.harness.specs import faults
from tensorprint.sources.base import ArraySource
from tensorprint.sources.readers.files import reading
from tensorprint.sources.resolve import as_source

_DEFAULT_LENGTH = 2  # of a symbolic axis: 1 would hide wrong broadcasting


class Feeds(NamedTuple):
    values: dict[str, Array]
    assumed_sizes: dict[str, int]
    unused: tuple[str, ...] = ()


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
    opened = open_model(model)
    reference = opened
    if reference_preprocessor is not None:
        reference = opened.edited(reference_preprocessor)
        if reference.signature != opened.signature:
            raise BadValueError(
                "reference_preprocessor changed the model's signature,"
                f" from {opened.signature} to {reference.signature}"
            )
    compare_options = CompareOptions.checked(rule, None, None, equal_nan=True)
    return run_both(
        opened, reference, make_feeds(opened, inputs, {}, seed), compare_options, optimize, seed
    )


def open_model(model: Any) -> Model:
    if type(model).__name__ == "ModelProto":
        return onnx_model.OnnxModel(model)
    if isinstance(model, str) and ("{" in model and "func" in model):
        return stablehlo_model.StableHloModel(model, "the StableHLO text")
    if not isinstance(model, str | os.PathLike):
        raise BadTypeError(
            f"a model is a path, an onnx.ModelProto or StableHLO text, not {type(model).__name__}"
        )
    path = Path(model)
    if not os.path.isfile(path):
        raise MissingFileError(f"{text.shortened(str(path), 200)}: no such model file")
    if path.suffix.lower() == ".onnx":
        return onnx_model.load(path)
    if path.suffix.lower() not in (".mlir", ".stablehlo", ".txt"):
        raise BadValueError(
            f"{path} is not named as a model; use .onnx, or .mlir for StableHLO text"
        )
    with reading(path, "read as text"):
        return stablehlo_model.StableHloModel(path.read_text("utf-8-sig"), str(path))


def make_feeds(model: Model, inputs: Any, dims: Mapping[str, int], seed: int) -> Feeds:
    """The model's inputs, checked or made up."""
    required = [each for each in model.inputs if not each.is_optional]
    symbols = list(
        dict.fromkeys(n for each in required for n in each.shape or () if isinstance(n, str))
    )
    if unknown := [name for name in dims if name not in symbols]:
        hint = did_you_mean(unknown[0], symbols) or f"; it has {symbols}"
        raise BadValueError(f"the model has no symbolic size {unknown[0]!r}{hint}")
    if inputs is not None:
        return _checked_feeds(model, required, inputs, dims, seed)
    assumed = {name: _DEFAULT_LENGTH for name in symbols if name not in dims}
    return Feeds(_made_up_feeds(required, dims, seed), assumed)


def _made_up_feeds(
    required: Sequence[Input], dims: Mapping[str, int], seed: int
) -> dict[str, Array]:
    if shapeless := [each.name for each in required if each.shape is None]:
        raise BadValueError(f"the model gives no shape for {shapeless[0]!r}; pass the inputs")
    feeds = fake_inputs(_specs(required, dims), seed)
    for name, values in feeds.items():
        if info(values.dtype).kind == "int" and values.itemsize >= 4:
            # Mostly indices and masks, for which 0 and 1 are safe.
            feeds[name] = np.asarray(values & 1)
    return feeds


def _checked_feeds(
    model: Model, required: Sequence[Input], inputs: Any, dims: Mapping[str, int], seed: int
) -> Feeds:
    given = materialize_inputs(inputs, seed)
    if not isinstance(inputs, Mapping) and not any(each.name in given for each in required):
        if len(given) != len(required):
            raise BadValueError(
                f"the model takes {text.counted(len(required), 'input')}, and {len(given)} were given"
            )
        given = dict(zip((each.name for each in required), given.values(), strict=True))
    sources = {
        name: as_source(tensor).with_values(f"input {name!r}") for name, tensor in given.items()
    }
    for name, source in sources.items():
        if source.dtype.kind in "UT":  # A model's strings are objects.
            sources[name] = ArraySource(source.read(nditer.whole(source.shape)).astype(object))
    used = [each for each in model.inputs if not each.is_optional or each.name in given]
    used = [
        each._replace(shape=sources[each.name].shape)
        if each.shape is None and each.name in sources
        else each
        for each in used
    ]
    lengths = dict(dims)
    for each in (each for each in used if each.name in sources):
        for symbol, length in zip(each.shape or (), sources[each.name].shape, strict=False):
            if isinstance(symbol, str):
                lengths.setdefault(symbol, length)
    check = check_specs(sources, _specs(used, lengths))
    if not check.ok:
        raise BadValueError(f"the inputs do not fit the model: {faults(check._rows)}")
    feeds = {
        each.name: np.array(
            sources[each.name].read(nditer.whole(sources[each.name].shape)), order="C"
        )
        for each in used
    }
    return Feeds(feeds, {}, check.unused)


def _specs(inputs: Sequence[Input], lengths: Mapping[str, int]) -> list[TensorSpec]:
    return [
        TensorSpec(
            each.name,
            each.dtype,
            [
                lengths.get(n, _DEFAULT_LENGTH) if isinstance(n, str) else n
                for n in each.shape or ()
            ],
        )
        for each in inputs
    ]


def run_both(
    model: Model,
    reference: Model,
    feeds: Feeds,
    compare_options: CompareOptions,
    optimize: bool,
    seed: int,
) -> RunResult:
    test, trusted = make_model_sides(model, reference, optimize)
    trials, record = run_sides(test, trusted, feeds.values, compare_options)
    names = name_model_sides(model, reference, optimize)
    return RunResult._of(Run(names, seed, trials, record, False, feeds.assumed_sizes, feeds.unused))


def make_model_sides(model: Model, reference: Model, optimize: bool) -> list[Side]:
    sides = (
        (model.backend, lambda values: model.run_backend(values, optimize)),
        (reference.interpreter, reference.run_reference),
    )
    return [Side(name[0].upper() + name[1:], np.errstate(all="ignore")(run)) for name, run in sides]


def name_model_sides(model: Model, reference: Model, optimize: bool) -> tuple[str, str]:
    return model.backend + ", unoptimised," * (not optimize), reference.interpreter
