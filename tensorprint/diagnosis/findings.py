"""What diagnosis returns. `reports.causes` makes sentences of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

PLACE_KINDS = ("region", "periodic")  # They say where, and not why.


class Cause(NamedTuple):
    """A claim that held. `statement` and `advice` are templates: see `fitting.words`."""

    kind: str
    statement: str
    expression: str
    advice: str
    facts: Mapping[str, Any]
    is_local: bool  # whether it fails for the elements that pass
    explained: int  # of the mismatches; an estimate if `is_sampled`
    mismatches: int
    is_sampled: bool
    holds_for: int | None = None  # of all elements, for a rule about them all


class Diagnosis(NamedTuple):
    causes: tuple[Cause, ...] = ()
    ruled_out: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()  # neither shown nor ruled out
    remark: str = ""  # something that is no cause, but worth knowing

    @property
    def is_rounding(self) -> bool:
        """Whether every cause is noise, a rounding or a text's few digits."""
        return bool(self.causes) and all(c.kind in ("noise", "rounded") for c in self.causes)

    @property
    def explains_where(self) -> bool:
        """Whether the causes account for every mismatch, and so a map of them would add nothing."""
        return any(c.explained == c.mismatches and not c.is_local for c in self.causes)
