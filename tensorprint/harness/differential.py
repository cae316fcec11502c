"""`run_and_compare`, which calls two functions on the same inputs and compares their results."""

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
from tensorprint.harness.runner import GIVEN_INPUT_LAYOUT, InputLayout, Inputs, Side, run_sides
from tensorprint.harness.specs import Specs, check_specs, index_specs_by_name
from tensorprint.reports.harness.problems import OutputsBreakSpecs, Problem, WrongLayout
from tensorprint.reports.harness.runs import REORDERED_LAYOUT, Run
from tensorprint.sources.resolve import as_leaf_source, is_tensor

AxisOrder: TypeAlias = Sequence[int]  # the axes in memory, outermost first

# The layouts of `layouts="all"`, each with the lowest rank at which it differs from the earlier ones.
_MIN_RANK_OF_LAYOUT = {"column-major": 2, "permuted": 3, "padded": 1, "offset": 0}


def run_and_compare(
    test: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any],
    rule: Rule | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    layouts: Literal["all"] | Mapping[str, AxisOrder] | None = None,
    result_layout: AxisOrder | Mapping[str, AxisOrder] | None = None,
    output_specs: Specs | None = None,
    check_dtype: bool = True,
) -> RunResult:
    """Call both functions on their own copies of `inputs`, and compare what they return.

    `inputs` are specs or real tensors, passed by position. `layouts` changes the memory layout of
    the test function's inputs. NaN equals NaN, since both sides had the same inputs.

    >>> from tensorprint.harness import TensorSpec
    >>> result = run_and_compare(lambda x: x + x, lambda x: 2 * x, [TensorSpec("x", "FP32", [4])])
    >>> result
    <RunResult Passed: <lambda> against <lambda> (seed 0)>
    """
    for role, function in (("test", test), ("reference", reference)):
        if not callable(function):
            raise BadTypeError(f"{role} must be a function, not {type(function).__name__}")
    compare_options = CompareOptions.from_arguments(
        rule, rtol, atol, equal_nan=True, check_dtype=check_dtype
    )
    arguments = materialize_inputs(inputs, seed)

    def check_outputs(actual: Any) -> Iterator[Problem]:
        if output_specs is not None:
            yield from _check_output_specs(actual, output_specs)
        if result_layout is not None:
            yield from _check_result_layout(actual, result_layout)

    trials, record = run_sides(
        Side("the test function", lambda copies: test(*copies.values())),
        Side("the reference function", lambda copies: reference(*copies.values())),
        arguments,
        compare_options,
        _list_input_layouts(arguments, layouts),
        check_outputs,
    )
    names = _get_function_name(test), _get_function_name(reference)
    lists_layouts = layouts == "all" and record is not None
    return RunResult._of(Run(names, seed, trials, record, lists_layouts))


def _get_function_name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _list_input_layouts(arguments: Inputs, requested: Any) -> list[InputLayout]:
    """Return one layout for each call of the test function. `requested` is the user's `layouts=`."""
    if requested is None:
        return [GIVEN_INPUT_LAYOUT]
    if isinstance(requested, Mapping):
        return [_make_reordered_layout(arguments, requested)]
    if not (isinstance(requested, str) and requested == "all"):
        raise BadValueError(
            f"layouts={requested!r} is not allowed; use 'all', or axis orders by input name"
        )
    tensors = {
        name: tensor
        for name, tensor in memory.collect_tensors(arguments).items()
        if memory.has_strides(tensor)
    }
    if not tensors:
        raise BadValueError(
            "layouts='all' needs a NumPy or torch input: the others have no layout to change"
        )
    highest_rank = max(tensor.ndim for tensor in tensors.values())
    input_layouts = [GIVEN_INPUT_LAYOUT]
    for layout, min_rank in _MIN_RANK_OF_LAYOUT.items():
        if highest_rank >= min_rank:
            placements = {
                name: layouts.place_in_layout(tensor, layout)
                for name, tensor in tensors.items()
                if memory.is_placeable(tensor)
            }
            input_layouts.append(InputLayout(layout, placements))
    return input_layouts


def _make_reordered_layout(arguments: Inputs, requested: Mapping[str, AxisOrder]) -> InputLayout:
    """Return the layout in which each named input has its requested axis order."""
    orders = {}
    for name, order in requested.items():
        if name not in arguments:
            hint = did_you_mean(str(name), arguments) or f"; they are {list(arguments)}"
            raise BadValueError(f"layouts names {name!r}, which is not an input{hint}")
        if not memory.has_strides(arguments[name]):
            raise BadTypeError(
                f"input {name!r} has no layout to choose; pass a NumPy array or a torch tensor"
            )
        rank = arguments[name].ndim
        orders[name] = layouts.validate_axis_order(order, rank, f"the layout of {name!r}")
    placements = {
        name: layouts.place_in_axis_order(arguments[name], order)
        for name, order in orders.items()
        if memory.is_placeable(arguments[name])
    }
    return InputLayout(REORDERED_LAYOUT, placements, orders)


def _check_output_specs(actual: Any, output_specs: Specs) -> Iterator[Problem]:
    """Yield a problem if the test function's outputs do not fit the specs."""
    outputs = trees.leaves(actual, is_tensor)
    wanted = index_specs_by_name(output_specs)
    has_names = isinstance(actual, Mapping) or any(name in outputs for name in wanted)
    if not has_names:
        # The outputs take the specs' names in order. Any further ones keep their paths.
        names = [*wanted, *list(outputs)[len(wanted) :]]
        outputs = dict(zip(names, outputs.values(), strict=False))
    check = check_specs(outputs, wanted)
    if not check.ok:
        yield OutputsBreakSpecs(check._rows)


def _check_result_layout(actual: Any, result_layout: Any) -> Iterator[Problem]:
    """Yield a problem for each output that does not have its required axis order."""
    outputs = trees.leaves(actual, is_tensor)
    orders = result_layout
    if not isinstance(orders, Mapping):
        orders = dict.fromkeys(outputs, result_layout)
    for path, order in orders.items():
        if path not in outputs:
            raise BadValueError(
                f"result_layout names {path!r}, but the results are {list(outputs)}"
            )
        source = as_leaf_source(outputs[path])
        order = layouts.validate_axis_order(order, None, "result_layout")
        if len(order) != len(source.shape) or not layouts.has_axis_order(source, order):
            is_only_output = path == trees.path(())
            yield WrongLayout(None if is_only_output else path, source.order, order)
