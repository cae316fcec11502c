"""What diagnosis returns."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Finding:
    """A cause that was checked against the data. `docs/diagnosis.md` lists the kinds."""

    kind: str
    message: str


class Diagnosis(NamedTuple):
    findings: tuple[Finding, ...] = ()
    remark: str = ""  # with no finding: what was ruled out
