"""The record of a run: its tensors in order, and the steps that took and made them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import nditer, trees
from tensorprint.api.dumps import write_dump
from tensorprint.api.loading import LoadedTensor
from tensorprint.descriptor import Layout
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError, UnknownNameError, did_you_mean
from tensorprint.formatting import text
from tensorprint.reports.harness.traces import nonfinite_origin
from tensorprint.reports.show.objects import Remarked
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import Archive, reading
from tensorprint.sources.readers.stored import FileStore, StoredSource
from tensorprint.sources.readers.unread import obstacles
from tensorprint.sources.resolve import as_source, is_tensor
from tensorprint.summary.inspection import inspect_tensor
from tensorprint.summary.structure import notes

TRACE_VERSION = 1
MOST_IN_MEMORY = 2**30  # bytes, past which a trace keeps its tensors in temporary files


@dataclasses.dataclass
class Step:
    """One call of a module, or one tap. Tensors go by their names in the trace."""

    path: str
    kind: str = ""  # the module's class; empty for a tap
    parent: int | None = None
    inputs: list[str] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    weights: int = 0  # elements, by which two modules are known to do the same job
    weight_noise: float = 0  # the relative error of its weights' quantisation
    is_root: bool = False  # whether the module is one that `record` was given
    checksums: list[int] = dataclasses.field(
        default_factory=list
    )  # of its own weights, in any order
    mask: str = ""  # the input that is its `attention_mask`
    broken_weight: str = ""  # one that holds NaN or inf, if its output does too
    grads: dict[str, str] = dataclasses.field(default_factory=dict)  # of its inputs and outputs
    weight_grads: list[str] = dataclasses.field(default_factory=list)

    def reversed(self) -> Step:
        """Its backward pass, which takes the outputs' gradients and gives the others."""
        taken, given = (
            [self.grads[n] for n in names if n in self.grads]
            for names in (self.outputs, self.inputs)
        )
        return dataclasses.replace(self, inputs=taken, outputs=given + self.weight_grads)


class Trace(Mapping[str, Any], Remarked):
    """Tensors by name, in the order in which they arose. An output has its module's path."""

    _members: dict[str, Source] = {}  # noqa: RUF012 - On the class too, where trees look for it.

    def __init__(self) -> None:
        self._members, self._steps = {}, list[Step]()
        self._by_content: dict[Hashable, Source] = {}
        self._held = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def _of(cls, tensors: Any) -> Trace:
        """Of a trace, a saved one, or any ordered collection of tensors."""
        if isinstance(tensors, Trace):
            return tensors
        trace, members = cls(), getattr(tensors, "_members", tensors)
        members = members.in_order() if isinstance(members, Archive) else members
        if isinstance(members, Archive) and (unread := obstacles(members.unread)):
            raise BadFileError(
                f"{unread[0]!r} may hold a step, and cannot be read ({members.unread[unread[0]]}); to do"
                " without it, pass --ignore, or in Python a dict of the other tensors"
            )
        leaves = trees.leaves(members, is_tensor, objects=True).items()
        trace._members = {
            name: as_source(leaf).with_values(name) for name, leaf in leaves if is_tensor(leaf)
        }
        trace._steps = [Step(name, outputs=[name]) for name in trace._members]
        if isinstance(members, Archive) and members.run is not None:
            with reading("the trace"):
                if members.run["version"] != TRACE_VERSION:
                    raise BadFileError(
                        f"the trace is of version {members.run['version']!r}; upgrade tensorprint"
                    )
                known = Step.__dataclass_fields__
                trace._steps = [
                    Step(**{k: v for k, v in each.items() if k in known})
                    for each in members.run["steps"]
                ]
            for step in trace._steps:  # The command may have chosen among the names.
                step.inputs, step.outputs = (
                    [n for n in names if n in members] for names in (step.inputs, step.outputs)
                )
                step.is_root |= bool(step.kind and not step.path)  # 0.2.0 did not store it.
        return trace

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an .npz that `tp.load` opens and `compare_traces` takes."""
        steps = [dataclasses.asdict(step) for step in self._steps]
        write_dump(Path(path), self._members, {"trace": {"version": TRACE_VERSION, "steps": steps}})

    def _add(self, name: str, values: Array) -> str:
        """Keep a copy, once however often the same values come, and give the name that it got."""
        values = np.array(values, order="C", subok=True)
        is_plain = type(values) is np.ndarray and not values.dtype.hasobject
        key: Hashable = object()
        if is_plain:
            digest = hashlib.sha1(values.reshape(-1).view(np.uint8).data).digest()
            key = (values.dtype, values.shape, digest)
        values.flags.writeable = False
        if key not in self._by_content:
            self._held += values.nbytes
            self._by_content[key] = (
                self._spilled(values)
                if is_plain and self._held > MOST_IN_MEMORY
                else ArraySource(values)
            )
        unused = name if name not in self._members else trees.unused_path((name,), self._members)
        self._members[unused] = self._by_content[key]
        return unused

    def _spilled(self, values: Array) -> Source:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="tensorprint-")
        path = Path(self._folder.name, str(len(self._by_content)))
        values.reshape(-1).view(np.uint8).tofile(path)
        os.utime(path, (0, 0))  # No one else writes it, so there is no clock tick to wait out.
        source = StoredSource(FileStore(path), Layout(values.dtype, values.shape))
        # The folder lasts as long as any of its tensors.
        weakref.finalize(source, id, self._folder)
        return source

    def _remarks(self) -> list[str]:
        """Where NaN or inf first arises from finite inputs."""
        is_broken = functools.cache(_is_broken)
        name = next((name for name, source in self._members.items() if is_broken(source)), None)
        for is_backward in (False, True):
            steps = [step.reversed() for step in self._steps] if is_backward else self._steps
            for step in steps:
                if name in step.inputs or name in step.outputs:
                    return [nonfinite_origin(steps, step, str(name), is_backward)]
        return []

    def __getitem__(self, name: str) -> Any:
        if name not in self._members:
            raise UnknownNameError(
                f"the trace has no tensor named {name!r}{did_you_mean(str(name), self._members, 3)}"
            )
        source = self._members[name]
        is_in_memory = isinstance(source, ArraySource)
        return source.read(nditer.whole(source.shape)) if is_in_memory else LoadedTensor(source)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<Trace of {text.counted(len(self._steps), 'step')}, with {text.counted(len(self), 'tensor')}>"


def _is_broken(source: Source) -> bool:
    profile = inspect_tensor(source, 0, read_all=True, with_notes=False).profile
    if profile is None or profile.first_nonfinite is None:
        return False
    return bool(profile.nans) or not notes(source, profile, only_faults=True).is_mask
