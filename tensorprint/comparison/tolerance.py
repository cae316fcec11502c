"""OLD NAME"""

from typing import Any

from tensorprint.reduce.rule import as_float

__all__ = ["ToleranceFormula", "as_float"]


def ToleranceFormula(rtol: Any, atol: Any) -> tuple[Any, Any]:
    return rtol, atol
