"""Fixtures that make the arithmetic take one path."""

import pytest

from tensorprint.reduce import native

# Each instruction set of the core that this processor runs, if the core is built.
INSTRUCTION_SETS = native._core.instruction_sets() if native.instruction_set else ()


@pytest.fixture(params=[*INSTRUCTION_SETS, "portable", "exact"])
def path(request, monkeypatch):
    name = request.param
    monkeypatch.setattr(native, "instruction_set", name if name in INSTRUCTION_SETS else None)
    if name == "exact":
        for module in ("reduce.rule", "reduce.host", "comparison.measure"):
            monkeypatch.setattr(f"tensorprint.{module}.fits_float64", lambda dtype: False)
    return name
