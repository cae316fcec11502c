"""The base class of the facts that explain a kernel's failure.

The subclasses are in the `*_findings` modules beside this one, grouped by subject.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

from tensorprint.diagnosis.findings import PLACE_KINDS


class KernelFinding(abc.ABC):
    """A verified fact about a failing kernel. `docs/kernels.md` lists the kinds."""

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """The public name of this kind of finding."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Return the sentences that follow the label in the report. "It" is the kernel."""

    @property
    def label(self) -> str | None:
        """The word that leads the finding in the report. None stands for "Cause" or "Also"."""
        return None

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return ()

    @property
    def blamed_sizes(self) -> tuple[str, ...]:
        return ()

    @property
    def details(self) -> Mapping[str, Any]:
        """The facts that users get in `Finding.details`, besides the blamed inputs and sizes."""
        return {}

    @property
    def shows_imprecision(self) -> bool:
        """Whether this finding shows that the error comes from low precision, not from a bug."""
        return False


@dataclasses.dataclass(frozen=True)
class DiagnosedCause(KernelFinding):
    """A cause that `compare` found from the two outputs alone, without calling the kernel again."""

    cause_kind: str
    message: str
    cause_details: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return self.cause_kind

    @property
    def is_location(self) -> bool:
        """Whether it says only where the errors are, and not why."""
        return self.cause_kind in PLACE_KINDS

    @property
    def label(self) -> str | None:
        return "Location" if self.is_location else None

    @property
    def details(self) -> Mapping[str, Any]:
        return self.cause_details

    def describe(self) -> str:
        return self.message
