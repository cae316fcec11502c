import dataclasses

import numpy as np
import pytest
from support import assert_reads_like

import tensorprint as tp

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


def test_register_adapter():
    Mine = dataclasses.make_dataclass("Mine", ["values", "note"])
    tp.register_adapter(Mine, lambda mine: mine.values)
    assert_reads_like(type("Derived", (Mine,), {})(NUMBERS, ""), NUMBERS)
    assert "1 tensor," in tp.format_summary([Mine(NUMBERS, "")])
    tp.register_adapter(Mine, lambda mine: mine)
    with pytest.raises(TypeError, match="back to itself"):
        tp.format_tensor(Mine(1, ""))
