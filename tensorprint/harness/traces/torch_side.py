"""A torch module as one side of `check_port`, and the ways in which it can be run."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness import memory
from tensorprint.harness.inputs import materialize_inputs
from tensorprint.harness.kernels.calling import make_side
from tensorprint.harness.tensors import framework_of, to_host, to_torch
from tensorprint.harness.tf32 import turn_off_tf32
from tensorprint.harness.traces.differentiation import Upstream, require_gradients
from tensorprint.harness.traces.jitter import measure_changes
from tensorprint.harness.traces.recorder import Recorder
from tensorprint.harness.traces.recording import record_with
from tensorprint.harness.traces.trace import Step, Trace
from tensorprint.sources.resolve import as_source

# Functions that change the values of tensors, by the tensors' names.
Edits = Mapping[str, Callable[[Any], Any]]
SecondCall = Literal["repeats", "remembers", "raises"]

_MAX_RERUN_ERROR = 1e-4  # A GPU may add float32 terms in another order each time.


class _TrialComplete(Exception):
    """Ends a run as soon as it has given all the tensors that are needed."""


class TorchSide:
    """A torch module with its inputs. Each run leaves both as they were."""

    def __init__(self, module: Any, inputs: Any, backward: bool) -> None:
        from tensorprint.harness.model_state import ModelState  # This imports torch.

        self.state = ModelState(module)
        # The first widened run sets these three.
        self.dtype = "float32"  # or the narrower dtype in which the model computes
        self.why_unwidened = ""  # what could not be computed in float32, if anything
        self.ranking_paths: set[str] = set()  # the steps that sort 16-bit values
        # A widened run also records each op's result that has one of these numbers of elements.
        self.intermediate_sizes: Collection[int] = ()
        self.records_parts = False  # whether those include the results inside fused ops
        self.widens_constants = True  # the tensors that `forward` makes of Python's numbers
        self.upstream = Upstream()
        self._module = module
        self._backward = self.differentiates_inputs = backward
        self._calls_twice = False
        self._extreme_draw: int | None = None
        self._call = make_side("", module, by_keyword=isinstance(inputs, Mapping)).function
        self._step_templates: dict[tuple[str, int], Step] = {}
        self._first_outputs = Trace()
        self._arguments = materialize_inputs(inputs, 0)
        self._given_tensors = memory.collect_tensors(self._arguments, objects=True)
        self._inputs = {
            name: tensor if framework_of(tensor) == "torch" else to_torch(to_host(tensor))
            for name, tensor in self._given_tensors.items()
        }
        # The largest float weight tells the model's device and dtype.
        weight = max(
            module.parameters(),
            key=lambda weight: weight.numel() if weight.is_floating_point() else 0,
            default=None,
        )
        self.weight_dtype = None
        if weight is not None:
            if not weight.is_meta:
                self._inputs = {name: x.to(weight.device) for name, x in self._inputs.items()}
            if weight.is_floating_point():
                self.weight_dtype = weight.dtype

    def collect_tensors(self, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the weights, buffers and inputs by name. An input's name is in parentheses."""
        tensors = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        return tensors | {f"({name})": x for name, x in (inputs or self._inputs).items()}

    @property
    def buffer_names(self) -> list[str]:
        return [name for name, _ in self._module.named_buffers()]

    def run_first(self) -> Trace:
        """Run with every op in float32, and keep the outputs for `is_repeatable`."""
        try:
            trace = self._run_with_fitting_inputs()
        except RuntimeError as error:
            if not self._backward or "requires_grad flags of leaf" not in str(error):
                raise
            # A model may set `requires_grad` on a view of its input, as wav2vec2 does.
            self.differentiates_inputs = False
            trace = self._run_with_fitting_inputs()
        self._first_outputs._members = {x: trace._members[x] for x in trace._steps[0].outputs}
        return trace

    def _run_with_fitting_inputs(self) -> Trace:
        """Try the inputs as they are given, and then in the weights' dtype."""
        try:
            return self.run_widened({})
        except Exception:  # torch's modules refuse a dtype with errors of several types.
            cast_inputs = {
                name: tensor.to(self.weight_dtype)
                for name, tensor in self._inputs.items()
                if tensor.is_floating_point()
            }
            if all(tensor is self._inputs[name] for name, tensor in cast_inputs.items()):
                raise
        self._inputs |= cast_inputs
        return self.run_widened({})

    def is_repeatable(self) -> bool:
        """Return whether the model's outputs are still those of its first run."""
        if self.why_unwidened:  # A kernel may add 16-bit terms in any order.
            return True
        return not _differ(self.run_widened({}, only=[""]), self._first_outputs)

    def depends_on_draws(self, tensor: str | None = None) -> bool:
        """Return whether random numbers can change a tensor, or the outputs if none has that name."""
        if not self.state.draws_random_numbers:
            return False
        watched, only = self._first_outputs, [""]
        if tensor and (source := self.run_widened({})._members.get(tensor)):
            watched, only = Trace(), []
            watched._members = {tensor: source}
        try:
            for extreme in (0, 1):
                self._extreme_draw = extreme
                if _differ(self.run_widened({}, only=only), watched):
                    return True
        except Exception:  # The model has used a draw, and could not work with an extreme one.
            return True
        finally:
            self._extreme_draw = None
        return False

    @contextmanager
    def calling_twice(self) -> Iterator[None]:
        """Make each run call the model twice, with no backward pass."""
        backward, self._backward, self._calls_twice = self._backward, False, True
        try:
            yield
        finally:
            self._backward, self._calls_twice = backward, False

    def try_second_call(self) -> SecondCall:
        """Return what the model does when it is called again with the same inputs."""
        if not self.state.is_changed_by_runs:
            return "repeats"
        try:
            with self.calling_twice():
                trace = self.run_widened({}, only=[""])
        except Exception:  # A cache may be full, or no longer fit the mask.
            return "raises"
        second = Trace()
        for names in zip(*(step.outputs for step in trace._steps), strict=False):
            second._members[names[0]] = trace._members[names[-1]]
        return "remembers" if _differ(trace, second) else "repeats"

    def run_unchanged(self) -> Trace:
        """Run the model as it is, in its own dtype."""
        return self._run(self._copy_inputs(), Recorder(), nullcontext())

    def run_widened(
        self, edits: Edits, changes: Edits | None = None, only: Sequence[str] = ()
    ) -> Trace:
        """Run with every op in float32, applying `edits` to the tensors as ops read them.

        `changes` overwrite the tensors that the run computes, by their names in the trace.
        `only` holds globs of the paths to record.
        """
        from tensorprint.harness.traces.hooks import is_in_backward_pass
        from tensorprint.harness.widened_model import WidenedModel

        mode = WidenedModel(self.state, widens_constants=self.widens_constants)
        inputs = self._copy_inputs()
        tensors = self.collect_tensors(inputs)
        for name, edit in edits.items():
            mode.add_edit(tensors[name], edit)
        own_thread = threading.get_ident()

        def read_wide_values(name: str, tensor: Any) -> Any:
            if framework_of(tensor) == "torch":  # Under `vmap`, the whole batch has the shadow.
                tensor = sys.modules["torch"].func.debug_unwrap(tensor)
            # A dispatch mode reaches autograd's threads, but not those that the model starts.
            if threading.get_ident() != own_thread and not is_in_backward_pass():
                mode.narrow_ops.add("it runs on several threads")
                mode.note_dtype(tensor)
            if changes and name in changes:
                mode.overwrite(tensor, changes[name])
            return mode.wide(tensor)

        def store_intermediate(op: str, result: Any) -> None:
            if result.numel() in self.intermediate_sizes and not is_in_backward_pass():
                recorder.store_intermediate(op, result)

        recorder = Recorder(only, read_wide_values)
        recorder.expects_all_gradients = True
        mode.on_result = store_intermediate
        if not only:
            mode.on_ranking = lambda: self.ranking_paths.update(recorder.list_running_paths()[-1:])
        mode.reports_parts, mode.extreme_draw = self.records_parts, self._extreme_draw
        trace = self._run(inputs, recorder, mode.running(), None if changes else mode.is_written)
        if mode.narrow_dtypes:
            self.dtype = min(str(dtype).removeprefix("torch.") for dtype in mode.narrow_dtypes)
            self.why_unwidened = ", ".join(sorted(mode.narrow_ops))
        # accelerate loads such a weight only for the call that uses it, so no edit can reach it.
        if any(weight.is_meta for weight in self._module.parameters()):
            self.why_unwidened = "its weights are offloaded"
        return trace

    def run_trial(
        self, edits: Edits, trace: Trace, name: str, values: Array, watched: Collection[str]
    ) -> dict[str, Array]:
        """Run until the `watched` tensors have arisen, and return them. Names are those of `trace`.

        The step that takes or returns the tensor `name` gets a copy of it, which holds `values`.
        """
        from tensorprint.harness.traces.hooks import pass_copies

        results: dict[str, Array] = {}

        def keep(watched_name: str, result: Array) -> Array:
            results[watched_name] = result.copy()
            if len(results) == len(watched):
                raise _TrialComplete
            return result

        changes: dict[str, Callable[[Array], Array]] = {name: lambda _: values}
        changes |= {x: functools.partial(keep, x) for x in watched}
        steps = {x: step for step in trace._steps for x in (*step.inputs, *step.outputs)}
        module = self._module.get_submodule(steps[name].path)
        # The model may also refuse the values, which then repair nothing.
        with pass_copies(module, of_outputs=name in steps[name].outputs), suppress(Exception):
            self.run_widened(edits, changes, [steps[x].path for x in changes])
        return results

    def _copy_inputs(self) -> dict[str, Any]:
        return {name: memory.copy_tensor(tensor) for name, tensor in self._inputs.items()}

    def _run(
        self,
        inputs: Mapping[str, Any],
        recorder: Recorder,
        context: Any,
        is_written: Callable[[Any], bool] | None = None,
    ) -> Trace:
        """Record the model's calls inside `context`, and the backward pass if it was asked for.

        With `is_written`, also store the arguments and buffers that the last call changed.
        """
        from tensorprint.harness.widened_model import turn_off_fast_attention

        recorder.step_templates = self._step_templates
        with self.state.restore_afterwards(), sys.modules["torch"].set_grad_enabled(self._backward):
            given = inputs.values() if self.differentiates_inputs else ()
            leaves = require_gradients(self._module, given) if self._backward else []
            recording = record_with(recorder, [self._module])
            with turn_off_tf32(), turn_off_fast_attention(), recording as trace, context:
                if self._calls_twice:
                    self._call(
                        self._make_arguments({name: x.clone() for name, x in inputs.items()})
                    )
                # A model may change its input in place, which autograd forbids for a leaf.
                inputs = {name: x.clone() if x.requires_grad else x for name, x in inputs.items()}
                arguments = self._make_arguments(inputs)
                before = self._collect_state(arguments) if is_written else {}
                output = self._call(arguments)
                if is_written:
                    for name, tensor in self._collect_state(arguments).items():
                        if tensor is not before.get(name) or is_written(tensor):
                            trace._written += recorder.store(name, tensor)
                if self._backward:
                    self.upstream.run_backward(output, leaves, trace)
        if trace._written:  # The model is restored by now.
            originals = self._collect_state(self._arguments)
            trace._before_writing = {
                x: as_source(originals[x]) for x in trace._written if x in originals
            }
        return trace

    def _make_arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return memory.substitute_tensors(self._arguments, self._given_tensors, inputs)

    def _collect_state(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors in which a call may leave results: its arguments, and the buffers."""
        given = memory.collect_tensors(arguments, objects=True)
        state = {f"argument {name}": tensor for name, tensor in given.items()}
        return state | {f"buffer {name}": x for name, x in self._module.named_buffers()}


def _differ(trace: Trace, outputs: Trace) -> bool:
    """Return whether any of `outputs` differs from its namesake in `trace`."""
    changes = measure_changes(trace, outputs, None)
    return any(
        changes[name].rel_l2 > _MAX_RERUN_ERROR
        if name in changes
        else not np.array_equal(np.asarray(trace.get(name)), outputs[name])
        for name in outputs
    )
