"""`run_and_compare`: two functions, the same inputs, and every way in which they can disagree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from tensorprint import trees
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Rule
from tensorprint.errors import BadTypeError, BadValueError, did_you_mean
from tensorprint.harness import layouts, memory
from tensorprint.harness.inputs import materialize_inputs
from tensorprint.harness.result import RunResult
from tensorprint.harness.runner import Placements, Side, run_sides
from tensorprint.harness.specs import Specs, by_name, check_specs
from tensorprint.reports.harness.runs import Problem, Run, UnfitOutputs, WrongLayout
from tensorprint.sources.resolve import as_leaf_source, is_tensor

Order: TypeAlias = Sequence[int]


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
    compare_options = CompareOptions.checked(
        rule, rtol, atol, equal_nan=True, check_dtype=check_dtype
    )
    given = materialize_inputs(inputs, seed)
    trials, record = run_sides(
        Side("The test function", lambda arguments: test(*arguments.values())),
        Side("The reference function", lambda arguments: reference(*arguments.values())),
        given,
        compare_options,
        dict(_variants(given, layouts)),
        lambda actual: _unmet_requirements(actual, result_layout, output_specs),
    )
    names = function_name(test), function_name(reference)
    return RunResult._of(Run(names, seed, trials, record, layouts == "all" and record is not None))


def function_name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _variants(given: dict[str, Any], wanted: Any) -> Iterator[tuple[str, Placements]]:
    """For each run of the test function: its layout's name, and where its inputs are to lie."""
    tensors = {
        name: x for name, x in memory.collect_tensors(given).items() if memory.has_strides(x)
    }
    filled = {name: x for name, x in tensors.items() if 0 not in x.shape}
    if isinstance(wanted, Mapping):
        orders = {name: _input_order(given, name, order) for name, order in wanted.items()}
        label = ", ".join(f"{name} in axis order {order}" for name, order in orders.items())
        placements = {
            name: layouts.placement_in_order(orders[name], x)
            for name, x in filled.items()
            if name in orders
        }
        yield f"reordered ({label})", placements
        return
    if wanted is not None and not (isinstance(wanted, str) and wanted == "all"):
        raise BadValueError(
            f"layouts={wanted!r} is not allowed; use 'all', or axis orders by input name"
        )
    yield "given", {}
    if wanted is None:
        return
    if not tensors:
        raise BadValueError(
            "layouts='all' needs a NumPy or torch input: the others have no layout to change"
        )
    for layout, least_rank in layouts.LEAST_RANKS.items():
        if any(x.ndim >= least_rank for x in tensors.values()):
            yield layout, {name: layouts.placement_in(layout, x) for name, x in filled.items()}


def _input_order(given: dict[str, Any], name: str, order: Order) -> tuple[int, ...]:
    if name not in given:
        hint = did_you_mean(str(name), given) or f"; they are {list(given)}"
        raise BadValueError(f"layouts names {name!r}, which is not an input{hint}")
    if not memory.has_strides(given[name]):
        raise BadTypeError(
            f"input {name!r} has no layout to choose; pass a NumPy array or a torch tensor"
        )
    return layouts.checked_order(order, given[name].ndim, f"the layout of {name!r}")


def _unmet_requirements(
    actual: Any, result_layout: Any, output_specs: Specs | None
) -> Iterator[Problem]:
    outputs = trees.leaves(actual, is_tensor)
    if output_specs is not None:
        wanted = by_name(output_specs)
        # Unnamed outputs take the specs' names in order.
        is_named = isinstance(actual, Mapping) or any(name in outputs for name in wanted)
        names = [*wanted, *list(outputs)[len(wanted) :]]
        check = check_specs(
            outputs if is_named else dict(zip(names, outputs.values(), strict=False)), wanted
        )
        if not check.ok:
            yield UnfitOutputs(check._rows)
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
            order = layouts.checked_order(order, None, "result_layout")
            if len(order) != len(source.shape) or not layouts.follows(source, order):
                yield WrongLayout(None if path == trees.path(()) else path, source.order, order)
