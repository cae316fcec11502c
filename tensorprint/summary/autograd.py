"""What torch's autograd knows about a tensor, read without side effects or warnings."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple


class AutogradState(NamedTuple):
    """A tensor's place in autograd. The defaults describe any value that is not a torch tensor."""

    grad_fn: str | None = None  # the name of the operation that made it, as in "AddBackward0"
    grad: object | None = None
    is_parameter: bool = False
    is_frozen: bool = False  # a parameter that does not require a gradient


def read_autograd_state(value: Any) -> AutogradState:
    """Return the autograd state of a torch tensor, or the default state for any other value."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return AutogradState()
    try:
        with torch._C.DisableTorchFunction():  # The caller's modes and subclasses must not run.
            grad_fn = value.grad_fn
            # torch warns if .grad is read on a tensor that does not keep it.
            keeps_grad = grad_fn is None or value.retains_grad
            is_parameter = isinstance(value, torch.nn.Parameter)
            return AutogradState(
                None if grad_fn is None else type(grad_fn).__name__,
                value.grad if keeps_grad else None,
                is_parameter,
                is_parameter and not value.requires_grad,
            )
    except Exception:  # torch refuses grad_fn for some views that were changed in place.
        return AutogradState()
