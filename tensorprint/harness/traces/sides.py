"""The two sides of `check_port`. Each is a model with its inputs, which can be traced."""

from __future__ import annotations

import os
import sys
from typing import Any

from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.harness.onnx_model import OnnxModel
from tensorprint.harness.run import open_model
from tensorprint.harness.traces.onnx_side import OnnxSide
from tensorprint.harness.traces.torch_side import TorchSide

PORT, REFERENCE = 0, 1  # their places wherever the two sides are listed


def open_side(model: Any, inputs: Any, role: str, backward: bool) -> TorchSide | OnnxSide:
    """Prepare a model for tracing. `role` is "port" or "reference", for error messages."""
    if isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return TorchSide(model, inputs, backward)
    could_be_onnx = isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto"
    opened = open_model(model) if could_be_onnx else None
    if not isinstance(opened, OnnxModel):
        raise BadTypeError(
            f"the {role} must be a torch module or an ONNX model, not {type(model).__name__}"
        )
    if backward:
        raise BadValueError(
            f"backward=True needs two torch modules, and the {role} is an ONNX model"
        )
    return OnnxSide(opened, inputs)
