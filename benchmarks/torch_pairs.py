"""Pairs that torch's makers hold to be equal: each op, and its decomposition in `torch._refs`."""

import itertools

import torch
import torch._refs as refs
import torch._refs.nn.functional as functional_refs
import torch._refs.special as special_refs
from torch.nn import functional as F

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1
floor frac i0 lgamma log log10 log1p log2 reciprocal round rsqrt sigmoid sign sin sinc sinh sqrt
square tan tanh trunc"""
BINARY = """add atan2 copysign div floor_divide fmax fmod hypot logaddexp logaddexp2 maximum mul pow
remainder sub xlogy"""
REDUCING = "amax amin cumprod cumsum log_softmax logsumexp mean prod softmax std sum var"
ACTIVATIONS = """celu elu gelu glu hardshrink hardtanh leaky_relu mish relu relu6 selu softplus
softshrink tanhshrink"""
LOSSES = "huber_loss l1_loss mse_loss pairwise_distance poisson_nll_loss smooth_l1_loss"
SPECIAL = "entr erfcx i0e i1 i1e log_ndtr logit ndtr ndtri"
# Outside these ranges the op is not defined.
RANGES = dict.fromkeys(["acos", "asin", "atanh", "erfinv"], (-0.99, 0.99))
RANGES |= dict.fromkeys(["logit", "ndtri", "entr"], (0.01, 0.99))
RANGES |= dict.fromkeys(
    ["log", "log10", "log1p", "log2", "rsqrt", "sqrt", "pow", "xlogy"], (0.01, 4)
)
RANGES |= {"acosh": (1.01, 9), "prod": (0.8, 1.2), "cumprod": (0.8, 1.2)}


def _ops():
    """The name, the op, its decomposition, and how many tensors they take."""
    groups = [
        (UNARY, torch, refs, 1),
        (BINARY, torch, refs, 2),
        (ACTIVATIONS, F, functional_refs, 1),
        (LOSSES, F, functional_refs, 2),
        (SPECIAL, torch.special, special_refs, 1),
    ]
    for names, own, decomposed, count in groups:
        for name in names.split():
            yield name, getattr(own, name), getattr(decomposed, name), count
    for name in REDUCING.split():
        functions = [getattr(torch, name), getattr(refs, name)]
        yield name, *(lambda x, f=f: f(x, -1) for f in functions), 1
    norms = [F.layer_norm, functional_refs.layer_norm]
    yield "layer_norm", *(lambda x, f=f: f(x, x.shape[-1:]) for f in norms), 1


def pairs():
    """The name, the kernel, the reference and the inputs. Each function takes each role."""
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    for (name, op, decomposed, count), dtype in itertools.product(_ops(), dtypes):
        torch.manual_seed(0)
        inputs = [torch.empty(16, 96) for _ in range(count)]
        inputs = [
            (x.uniform_(*RANGES[name]) if name in RANGES else x.normal_(0, 2)).to(dtype)
            for x in inputs
        ]
        try:
            op(*inputs), decomposed(*inputs)
        except (RuntimeError, NotImplementedError):  # Some have no 16-bit form on a CPU.
            continue
        yield f"{name}, {dtype}", op, decomposed, inputs
        yield f"{name} decomposed, {dtype}", decomposed, op, inputs
