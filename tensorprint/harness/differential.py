"""`run_and_compare`: two functions, the same inputs, and every way in which they can disagree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from tensorprint import trees
from tensorprint.api.compare import compare_by, screened
from tensorprint.api.results import Comparison
from tensorprint.comparison.criteria import Criteria
from tensorprint.comparison.rules import Bitwise, Rule
from tensorprint.errors import BadTypeError, BadValueError, NoDataError, did_you_mean
from tensorprint.formatting import text
from tensorprint.harness import layouts as memory
from tensorprint.harness.inputs import fake_inputs
from tensorprint.harness.result import RunResult, concluded, raised
from tensorprint.harness.specs import Specs, TensorSpec, by_name, check_specs
from tensorprint.sources.resolve import as_leaf_source, is_tensor

Order: TypeAlias = Sequence[int]
_UNCHANGED = Criteria(Bitwise())
_BUFFER_ADVICE = (
    "If it fills an output buffer, wrap it in a function that allocates and returns that."
)


def run_and_compare(
    test: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any],
    rule: Rule | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    layouts: Literal["all"] | Mapping[str, Order] | None = None,
    result_layout: Order | Mapping[str, Order] | None = None,
    output_specs: Specs | None = None,
    check_dtype: bool = True,
) -> RunResult:
    """Call both functions on their own copies of `inputs`, and compare what they return.

    `inputs` are specs or real tensors, passed by position. `layouts` changes the memory layout of
    the test function's inputs. NaN equals NaN, since both sides had the same inputs.

    >>> result = run_and_compare(lambda x: x + x, lambda x: 2 * x, [TensorSpec("x", "FP32", [4])])
    >>> result
    <RunResult Passed: <lambda> against <lambda> (seed 0)>
    """
    for side, function in (("test", test), ("reference", reference)):
        if not callable(function):
            raise BadTypeError(f"{side} must be a function, not {type(function).__name__}")
    criteria = Criteria.checked(rule, rtol, atol, equal_nan=True, check_dtype=check_dtype)
    given = realised(inputs, seed)
    subject = " against ".join(
        text.escaped(getattr(f, "__name__", type(f).__name__)) for f in (test, reference)
    )
    variants = list(_variants(given, layouts))
    expected, reference_problems = _call(
        "The reference function", reference, given, _own_copies(given)
    )
    # A copy, in case the test function writes to the buffer that the reference returned.
    expected = trees.mapped(expected, memory.copied, is_tensor)
    problems, comparisons, passed = list(reference_problems), [], []
    for label, arguments in variants:
        actual, found = _call("The test function", test, given, arguments())
        if actual is not None:
            found += _unmet_requirements(actual, result_layout, output_specs)
        if actual is not None and expected is not None:
            comparisons.append(compare_by(actual, expected, criteria, diagnose=True))
            found += [] if comparisons[-1].ok else [comparisons[-1].format(color=False)]
        if not found:
            passed.append(label)
        elif len(problems) == len(reference_problems):  # One layout in full is enough to read.
            problems += [
                f"With {label} inputs:\n{each}" if label != "given" else each for each in found
            ]
            if label == "given":
                break
        else:
            problems.append(f"It also fails with {label} inputs.")
    notes = (
        [f"Layouts that pass: {', '.join(passed)}."]
        if layouts == "all" and passed and expected is not None
        else []
    )
    shown: Comparison | None = min(comparisons, key=bool, default=None)
    return concluded(subject, seed, shown, problems, notes)


def realised(inputs: Any, seed: int) -> dict[str, Any]:
    """The inputs by name, with made-up values for those that are specs."""
    if is_tensor(inputs) or isinstance(inputs, TensorSpec):
        inputs = [inputs]
    if not isinstance(inputs, Mapping):
        if not isinstance(inputs, Sequence) or isinstance(inputs, str):
            raise BadTypeError(
                f"inputs must be a list or a mapping of specs or tensors, not {type(inputs).__name__}"
            )
        names = iter(by_name([each for each in inputs if isinstance(each, TensorSpec)]))
        inputs = {
            next(names) if isinstance(each, TensorSpec) else f"input {nth}": each
            for nth, each in enumerate(inputs)
        }
    specs = {name: each for name, each in inputs.items() if isinstance(each, TensorSpec)}
    return {**inputs, **fake_inputs(specs, seed)}


def _variants(
    given: dict[str, Any], layouts: Any
) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    """For each run of the test function: its layout's name, and a maker of its arguments."""
    if isinstance(layouts, Mapping):
        orders = {name: _input_order(given, name, order) for name, order in layouts.items()}
        label = ", ".join(f"{name} in axis order {order}" for name, order in orders.items())

        def reordered() -> dict[str, Any]:
            return {
                name: memory.in_order(each, orders[name]) if name in orders else memory.copied(each)
                for name, each in given.items()
            }

        yield text.escaped(f"reordered ({label})"), reordered
        return
    if layouts is not None and not (isinstance(layouts, str) and layouts == "all"):
        raise BadValueError(
            f"layouts={layouts!r} is not allowed; use 'all', or axis orders by input name"
        )
    yield "given", functools.partial(_own_copies, given)
    if layouts is None:
        return
    ranks = [
        leaf.ndim for leaf in trees.leaves(given, is_tensor).values() if memory.has_strides(leaf)
    ]
    if not ranks:
        raise BadValueError(
            "layouts='all' needs a NumPy or torch input: the others have no layout to change"
        )
    for layout, least_rank in zip(memory.OTHER_LAYOUTS, (2, 3, 1, 0), strict=True):
        if max(ranks) >= least_rank:
            yield layout, functools.partial(_own_copies, given, layout)


def _own_copies(given: dict[str, Any], layout: str | None = None) -> dict[str, Any]:
    return {name: memory.copied(each, layout) for name, each in given.items()}


def _input_order(given: dict[str, Any], name: str, order: Order) -> tuple[int, ...]:
    if name not in given:
        hint = did_you_mean(str(name), given) or f"; they are {list(given)}"
        raise BadValueError(f"layouts names {name!r}, which is not an input{hint}")
    if not memory.has_strides(given[name]):
        raise BadTypeError(
            f"input {name!r} has no layout to choose; pass a NumPy array or a torch tensor"
        )
    return memory.checked_order(order, given[name].ndim, f"the layout of {name!r}")


def _call(
    side: str, function: Callable[..., Any], given: dict[str, Any], arguments: dict[str, Any]
) -> tuple[Any, list[str]]:
    """What it returned, or None if it raised, and what went wrong."""
    try:
        returned = function(*arguments.values())
    except Exception as error:
        return None, [raised(side, error)]
    problems = []
    for name, argument in arguments.items():
        after, before = _watched(argument), _watched(given[name])
        try:
            if screened(after, before, _UNCHANGED):
                continue
            change = compare_by(after, before, _UNCHANGED, diagnose=False)
        except NoDataError:  # It was donated, as JAX allows: gone, but not changed.
            continue
        if not change.ok:
            problems.append(
                f"{side} changed its input {name!r} (actual is after the call, expected before):"
                f"\n{change.format(color=False)}\n\n{_BUFFER_ADVICE}"
            )
    if returned is None:
        problems.append(f"{side} returned None. {_BUFFER_ADVICE}")
    return returned, problems


def _watched(argument: Any) -> Any:
    """Its tensors and numbers. Other objects need not equal their own copies."""
    if is_tensor(argument):
        return argument
    leaves = trees.leaves(argument, is_tensor).items()
    return {path: leaf for path, leaf in leaves if is_tensor(leaf) or trees.is_literal(leaf)}


def _unmet_requirements(actual: Any, result_layout: Any, output_specs: Specs | None) -> list[str]:
    outputs, problems = trees.leaves(actual, is_tensor), []
    if output_specs is not None:
        wanted = by_name(output_specs)
        # Unnamed outputs take the specs' names in order.
        is_named = isinstance(actual, Mapping) or any(name in outputs for name in wanted)
        names = [*wanted, *list(outputs)[len(wanted) :]]
        check = check_specs(
            outputs if is_named else dict(zip(names, outputs.values(), strict=False)), wanted
        )
        problems += (
            [] if check.ok else [f"The test function's outputs do not fit output_specs:\n{check}"]
        )
    if result_layout is not None:
        orders = (
            result_layout
            if isinstance(result_layout, Mapping)
            else dict.fromkeys(outputs, result_layout)
        )
        for path, order in orders.items():
            if path not in outputs:
                raise BadValueError(
                    f"result_layout names {path!r}, but the results are {list(outputs)}"
                )
            source = as_leaf_source(outputs[path])
            order = memory.checked_order(order, None, "result_layout")
            if len(order) != len(source.shape) or not memory.follows(source, order):
                which = "The result" if path == "(root)" else text.escaped(f"Result {path}")
                problems.append(
                    f"{which} has the layout {source.order}, where result_layout requires {order}."
                )
    return problems
