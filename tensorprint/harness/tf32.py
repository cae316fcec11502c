"""TF32: an NVIDIA GPU may round the operands of float32 products to 10 bits of mantissa.

By default torch does so in convolutions and RNNs, and JAX in every product.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorprint.harness.tensors import framework_of

# The relative error of one layer whose operands are both rounded to TF32.
TF32_ERROR = 4e-4
_FULL_JAX_PRECISIONS = ("highest", "float32", "F32_F32_F32")


@contextmanager
def turn_off_tf32() -> Iterator[None]:
    """Make torch multiply float32 in full precision inside the block."""
    torch = sys.modules["torch"]
    backends = torch.backends
    with ExitStack() as restore:
        # cuDNN's own switch for TF32 cannot be set back to its default, so cuDNN is not used.
        restore.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
        backends.cudnn.enabled = False
        if _matmul_allows_tf32():
            # torch has older and newer switches, and raises if a program finds them at odds.
            newer: list[Any] = [
                getattr(x, "matmul", None) for x in (backends.cuda, backends.mkldnn)
            ]
            newer = [x for x in newer if hasattr(x, "fp32_precision")]
            for holder in newer:
                restore.callback(setattr, holder, "fp32_precision", holder.fp32_precision)
                holder.fp32_precision = "ieee"
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        yield


def may_model_use_tf32(model: Any) -> bool:
    """Return whether a torch module has float32 weights on a GPU that may multiply them in TF32."""
    torch = sys.modules["torch"]
    tensors = itertools.chain(model.parameters(), model.buffers())
    weights = [x for x in tensors if x.is_cuda and x.dtype == torch.float32]
    if not weights:
        return False
    # cuDNN's switch covers only RNNs and convolutions, whose weights have three axes or more.
    uses_cudnn = any(not torch.nn.parameter.is_lazy(x) and x.ndim > 2 for x in weights)
    uses_cudnn |= any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
    return _matmul_allows_tf32() or (uses_cudnn and _cudnn_allows_tf32())


def may_come_from_tf32(tensor: Any) -> bool:
    """Return whether a torch tensor, JAX array or JAX tracer may have been computed in TF32."""
    framework = framework_of(tensor)
    if framework == "numpy" or not str(tensor.dtype).endswith("float32"):
        return False
    if framework == "torch":
        return bool(tensor.is_cuda and (_matmul_allows_tf32() or _cudnn_allows_tf32()))
    jax = sys.modules["jax"]
    is_full = jax.config.jax_default_matmul_precision in _FULL_JAX_PRECISIONS
    return jax.default_backend() == "gpu" and not is_full


def _matmul_allows_tf32() -> bool:
    matmul = sys.modules["torch"].backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # From torch 2.9 on. Reading it never raises.
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def _cudnn_allows_tf32() -> bool:
    cudnn = sys.modules["torch"].backends.cudnn
    if hasattr(cudnn, "conv"):
        return bool(
            cudnn.enabled and "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        )
    return bool(cudnn.enabled and cudnn.allow_tf32)
