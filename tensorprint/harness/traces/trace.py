"""A trace: the tensors of one run in order, and the steps that took and produced them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import trees
from tensorprint.api.dumps import write_dump
from tensorprint.api.loading import LoadedTensor
from tensorprint.descriptor import Layout
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError, UnknownNameError, did_you_mean
from tensorprint.formatting import text
from tensorprint.reports.harness.trace_records import Label, NonfiniteOrigin
from tensorprint.reports.harness.traces import describe_nonfinite_origin
from tensorprint.reports.show.values import Remarked
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import Archive, wrap_read_errors
from tensorprint.sources.readers.stored import FileStore, StoredSource
from tensorprint.sources.readers.unread import find_blocking_items
from tensorprint.sources.resolve import as_source, is_tensor
from tensorprint.summary.inspection import inspect_tensor

TRACE_VERSION = 1
ONNX_GRAPH = "ONNX graph"  # the kind of the root step of an ONNX model
MAX_BYTES_IN_MEMORY = 2**30  # Past this, a trace keeps its tensors in temporary files.


@dataclasses.dataclass
class Step:
    """One call of a module or of `tap`, or one tensor from a plain file or collection (a dump).

    It refers to tensors by their names in the trace. The field names are part of the format of a
    saved trace.
    """

    path: str
    kind: str = ""  # the module's class; empty for a tap or a dump
    parent: int | None = None  # the index of the step that called this one
    inputs: list[str] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    weights: int = 0  # the number of weight elements, its children's included
    weight_noise: float = 0  # the relative error that quantisation gave its weights
    is_root: bool = False  # whether the module was passed to `record`
    # One for each of its own weight matrices. The order of the elements does not affect them.
    checksums: list[int] = dataclasses.field(default_factory=list)
    half_checksums: list[int] = dataclasses.field(default_factory=list)  # the same, in float16
    mask: str = ""  # the name of the input that is its `attention_mask`
    broken_weight: str = ""  # the name of a weight that holds NaN or inf, if the output does too
    # The name of the gradient of each input and output that has one.
    grads: dict[str, str] = dataclasses.field(default_factory=dict)
    weight_grads: list[str] = dataclasses.field(default_factory=list)
    # For the gradient of each matrix, what `model_weights.compute_products` gives.
    weight_products: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    # Its weights, and its differentiable inputs and outputs, that the backward pass did not reach.
    unreached: list[str] = dataclasses.field(default_factory=list)
    # For each of its own weights, hashes of short runs of values, which show the weight's layout.
    weight_marks: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def is_module(self) -> bool:
        """Whether the step is a module or an ONNX node, and not a tap or a dump."""
        return bool(self.kind)

    def contains(self, path: str) -> bool:
        """Return whether the submodule or weight at `path` lies inside this step's module."""
        return not self.path or path.startswith(f"{self.path}.")

    def to_backward(self) -> Step:
        """Return the step's backward pass, from the outputs' gradients to all other gradients."""
        output_grads = [self.grads[name] for name in self.outputs if name in self.grads]
        input_grads = [self.grads[name] for name in self.inputs if name in self.grads]
        return dataclasses.replace(
            self, inputs=output_grads, outputs=input_grads + self.weight_grads
        )


class Trace(Mapping[str, Any], Remarked):
    """The tensors of a run by name, in the order in which they arose.

    A module's output is named by the module's path.
    """

    # Declared on the class too, because that is where `trees` looks for it.
    _members: dict[str, Source] = {}  # noqa: RUF012

    def __init__(self) -> None:
        self._members = {}
        self._steps: list[Step] = []
        # The results of single ops that `check_port` keeps, each with the step that ran the op.
        self._intermediates: dict[str, int] = {}
        # The tensors inside objects that a first call returns beside its outputs, such as a cache.
        self._held_outputs: list[str] = []
        # What the call wrote to, as it left it. The names are like "argument x" and "buffer y".
        self._written: list[str] = []
        self._before_writing: dict[str, Source] = {}  # what those held before, if they existed
        self._allows_tf32 = False  # whether a GPU may have multiplied float32 in TF32
        self._source_by_content: dict[Hashable, Source] = {}
        self._stored_bytes = 0
        self._spill_folder: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def _of(cls, tensors: Any) -> Trace:
        """Convert a trace, a saved trace, or any ordered collection of tensors to a `Trace`."""
        if isinstance(tensors, Trace):
            return tensors
        members = getattr(tensors, "_members", tensors)
        if isinstance(members, Archive):
            members = members.in_order()
            _check_all_readable(members)
        trace = cls()
        for name, leaf in trees.leaves(members, is_tensor, objects=True).items():
            if is_tensor(leaf):
                trace._members[name] = as_source(leaf).with_values(name)
        if isinstance(members, Archive) and members.run is not None:
            trace._steps = _load_steps(members.run, members)
            trace._allows_tf32 = bool(members.run.get("allows_tf32"))
            held = members.run.get("held_outputs", ())
            trace._held_outputs = [name for name in trace._members if name in held]
        else:
            trace._steps = [Step(name, outputs=[name]) for name in trace._members]
        return trace

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as an .npz file that `tp.load` opens and `compare_traces` accepts."""
        steps = [dataclasses.asdict(step) for step in self._steps]
        run = {
            "version": TRACE_VERSION,
            "steps": steps,
            "allows_tf32": self._allows_tf32,
            "held_outputs": self._held_outputs,
        }
        write_dump(Path(path), self._members, {"trace": run})

    def _add(self, name: str, values: Array) -> str:
        """Store a copy of `values`, and return its name, which is made unique if need be.

        Tensors with identical contents share one copy.
        """
        values = np.array(values, order="C", subok=True)
        is_plain = type(values) is np.ndarray and not values.dtype.hasobject
        key: Hashable = object()
        if is_plain:
            digest = hashlib.sha1(values.reshape(-1).view(np.uint8).data).digest()
            key = (values.dtype, values.shape, digest)
        values.flags.writeable = False
        if key not in self._source_by_content:
            self._stored_bytes += values.nbytes
            if is_plain and self._stored_bytes > MAX_BYTES_IN_MEMORY:
                self._source_by_content[key] = self._spill_to_file(values)
            else:
                self._source_by_content[key] = ArraySource(values)
        if name in self._members:
            name = trees.unused_path((name,), self._members)
        self._members[name] = self._source_by_content[key]
        return name

    def _spill_to_file(self, values: Array) -> Source:
        """Write `values` to a temporary file, and return a source that reads them from there."""
        if self._spill_folder is None:
            self._spill_folder = tempfile.TemporaryDirectory(prefix="tensorprint-")
        path = Path(self._spill_folder.name, str(len(self._source_by_content)))
        values.reshape(-1).view(np.uint8).tofile(path)
        # A reader waits until a new file's timestamp is safely in the past. Nothing else writes
        # this file, so backdate it.
        os.utime(path, (0, 0))
        source = StoredSource(FileStore(path), Layout(values.dtype, values.shape))
        # The finalizer holds the folder, which therefore lasts as long as any of its tensors.
        weakref.finalize(source, id, self._spill_folder)
        return source

    def _remarks(self) -> list[str]:
        """Return what `tp.show` adds below the list of tensors: where NaN or inf first arises."""
        is_faulty = functools.cache(_has_unintended_nonfinite)
        name = next((name for name, source in self._members.items() if is_faulty(source)), None)
        origin = None if name is None else _find_nonfinite_origin(self._steps, name)
        return [] if origin is None else [describe_nonfinite_origin(origin)]

    def __getitem__(self, name: str) -> Any:
        if name not in self._members:
            suggestion = did_you_mean(str(name), self._members, 3)
            raise UnknownNameError(f"the trace has no tensor named {name!r}{suggestion}")
        source = self._members[name]
        if isinstance(source, ArraySource):
            return source.read_whole()
        return LoadedTensor(source)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        steps = text.format_count_of(len(self._steps), "step")
        return f"<Trace of {steps}, with {text.format_count_of(len(self), 'tensor')}>"


def get_key(name: str) -> str:
    """Return what follows the root's name, as in "(root).logits" or "(root):mask"."""
    return re.sub(r"^[^.:\[]*", "", name)


def _check_all_readable(members: Archive) -> None:
    """Raise if a file holds an entry that cannot be read, since that entry might be a step."""
    if unread := find_blocking_items(members.unread):
        name = unread[0]
        raise BadFileError(
            f"{name!r} may hold a step, and cannot be read ({members.unread[name]}); to do"
            " without it, pass --ignore, or in Python a dict of the other tensors"
        )


def _load_steps(saved: Mapping[str, Any], tensors: Mapping[str, Any]) -> list[Step]:
    """Return the steps of a saved trace, with only those inputs and outputs that are in `tensors`."""
    with wrap_read_errors("the trace"):
        if saved["version"] != TRACE_VERSION:
            raise BadFileError(f"the trace is of version {saved['version']!r}; upgrade tensorprint")
        known_fields = Step.__dataclass_fields__
        steps = [
            Step(**{field: value for field, value in fields.items() if field in known_fields})
            for fields in saved["steps"]
        ]
    for step in steps:
        # The command's flags may have selected only some of the tensors.
        step.inputs = [name for name in step.inputs if name in tensors]
        step.outputs = [name for name in step.outputs if name in tensors]
        if step.is_module and not step.path:  # Version 0.2.0 did not store `is_root`.
            step.is_root = True
    return steps


def _has_unintended_nonfinite(source: Source) -> bool:
    """Return whether a tensor holds NaN, or holds inf without being an attention mask."""
    return inspect_tensor(source, read_all=True, depth="masks").has_fault


def _find_nonfinite_origin(steps: Sequence[Step], name: str) -> NonfiniteOrigin | None:
    """Return the step that produced `name`, the first tensor of a trace that holds NaN or inf."""
    for is_backward in (False, True):
        candidates = [step.to_backward() for step in steps] if is_backward else steps
        step = next((step for step in candidates if name in step.inputs + step.outputs), None)
        if step is not None:
            break
    else:
        return None
    if name in step.outputs:
        producer = step
    elif step.parent is not None:
        producer = steps[step.parent]
    else:
        return NonfiniteOrigin("model input", Label(step.path, step.kind), name)
    label = Label(producer.path, producer.kind)
    if is_backward:
        return NonfiniteOrigin("gradient", label, name)
    if producer is not step:
        return NonfiniteOrigin("own code", label, step.path)
    if step.broken_weight:
        weight = f"{step.path}.{step.broken_weight}" if step.path else step.broken_weight
        return NonfiniteOrigin("weight", label, weight)
    return NonfiniteOrigin("finite inputs" if step.inputs else "no inputs", label, name)
