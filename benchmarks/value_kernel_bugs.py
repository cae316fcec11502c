"""Kernel bugs that are right on randn and wrong on values that real models produce.

The cases are model-labelled. Each builder takes `bug` and returns (kernel, reference, make), as in
`hidden_kernel_bugs`. Where the bug is in the backward pass, the inputs require gradients.
"""

import torch
import torch.nn.functional as F

from benchmarks import hidden_kernel_bugs
from benchmarks.hidden_kernel_bugs import (
    BF16,
    EPS,
    F16,
    F32,
    INF,
    attend,
    case,
    custom_op,
    rms_norm,
    rotate,
    rstd,
    wide,
)

TILE = 32


def row_sum(x):
    return sum(tile.sum(-1, keepdim=True) for tile in x.split(TILE, -1))


def row_max(x):
    return torch.stack([tile.amax(-1, keepdim=True) for tile in x.split(TILE, -1)]).amax(0)


def shift_and_log_sum(x):
    """The two terms of log_softmax, kept apart so that a large maximum loses no bits."""
    shifted = x - row_max(x)
    return shifted, row_sum(shifted.exp()).log()


def dot(a, b):
    tiles = zip(a.split(TILE, -1), b.split(TILE, -2), strict=True)
    return sum(wide(left) @ wide(right) for left, right in tiles)


def causal(q, k):
    return torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None]


def with_grad(*inputs):
    return tuple(x.requires_grad_() for x in inputs)


# ---- large values ----


@case(
    "edge_values",
    BF16,
    "GELU's tanh is (e - 1) / (e + 1), so x over about 10 gives NaN.",
    M=8,
    N=48,
)
def gelu_tanh_from_exp(bug):
    def kernel(x):
        h = wide(x)
        z = 2 * 0.7978845608028654 * (h + 0.044715 * h * h * h)
        gate = 0.5 * (1 + (z.exp() - 1) / (z.exp() + 1)) if bug else z.sigmoid()
        return (h * gate).to(x.dtype)

    return kernel, lambda x: F.gelu(x, approximate="tanh"), lambda r, M, N: (r(M, N),)


@case(
    "edge_values",
    F16,
    "Unscaled scores are kept in float16, so a q.k over 65504 gives NaN.",
    H=2,
    L=20,
    D=64,
)
def attention_scores_overflow_half(bug):
    def kernel(q, k, v):
        s = dot(q, k.mT)
        s = (wide(s.to(q.dtype)) if bug else s) * q.shape[-1] ** -0.5
        p = (s - row_max(s)).exp()
        return dot(p / row_sum(p), v).to(q.dtype)

    return (
        kernel,
        lambda q, k, v: attend(q, k, v),
        lambda r, H, L, D: (r(H, L, D), r(H, L, D), r(H, L, D)),
    )


@case(
    "edge_values",
    F32,
    "The loss is -log(softmax), so a target 104 below the top logit gives inf.",
    T=16,
    V=72,
)
def cross_entropy_logs_the_probability(bug):
    def kernel(logits, target):
        shifted, log_sum = shift_and_log_sum(wide(logits))
        log_p = shifted.gather(1, target[:, None]) - log_sum
        return -(log_p.exp().log() if bug else log_p)[:, 0].to(logits.dtype)

    def reference(logits, target):
        return -logits.log_softmax(-1).gather(1, target[:, None])[:, 0]

    return kernel, reference, lambda r, T, V: (r(T, V), r.ints(V, T))


@case(
    "edge_values",
    BF16,
    "A teacher probability that underflows to 0 gives 0 * log(0), which is NaN.",
    T=10,
    V=72,
)
def kl_divergence_zero_probability(bug):
    def kernel(student, teacher):
        log_q, log_p = (torch.sub(*shift_and_log_sum(wide(x))) for x in (student, teacher))
        p = log_p.exp()
        terms = p * (p.log() - log_q) if bug else torch.where(p == 0, 0, p * (log_p - log_q))
        return row_sum(terms)[:, 0].to(student.dtype)

    def reference(student, teacher):
        terms = F.kl_div(wide(student).log_softmax(-1), wide(teacher).softmax(-1), reduction="none")
        return terms.sum(-1).to(student.dtype)

    return kernel, reference, lambda r, T, V: (r(T, V), r(T, V))


@case(
    "edge_values",
    F32,
    "A chunk's decay is split into exp(a) * exp(-b), which overflows when gates stay over 6.",
    T=40,
    D=8,
)
def chunked_scan_factors_the_decay(bug):
    def kernel(x, gate):
        state, chunks = wide(x).new_zeros(x.shape[1]), []
        for h, g in zip(wide(x).split(16), (-F.softplus(wide(gate))).split(16), strict=True):
            total, step = g.cumsum(0), torch.arange(len(g))
            lag = (step[:, None] - step)[..., None]
            if bug:
                decay = total.exp()[:, None] * (-total).exp()
            else:
                decay = torch.where(lag > 0, g[:, None], 0).cumsum(0).exp()
            chunks.append((torch.where(lag >= 0, decay, 0) * h).sum(1) + total.exp() * state)
            state = chunks[-1][-1]
        return torch.cat(chunks).to(x.dtype)

    def reference(x, gate):
        state, states = 0, []
        for h, g in zip(wide(x), wide(gate), strict=True):
            state = (-F.softplus(g)).exp() * state + h
            states.append(state)
        return torch.stack(states).to(x.dtype)

    return kernel, reference, lambda r, T, D: (r(T, D), r(T, D))


@case(
    "edge_values",
    BF16,
    "The clamped SwiGLU limits the linear half from above only, so it is wrong below -7.",
    M=8,
    N=48,
)
def swiglu_clamps_one_side(bug):
    def kernel(gate, x):
        g, h = wide(gate).clamp(max=7), wide(x).clamp(None if bug else -7, 7)
        return (g / (1 + (-1.702 * g).exp()) * (h + 1)).to(x.dtype)

    def reference(gate, x):
        g = wide(gate).clamp(max=7)
        return (g * (1.702 * g).sigmoid() * (wide(x).clamp(-7, 7) + 1)).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N), r(M, N))


@case(
    "edge_values",
    BF16,
    "The bfloat16 activations are cast to float16 for the dot, so entries over 65504 give inf.",
    M=12,
    N=20,
    K=48,
)
def matmul_casts_bfloat_to_half(bug):
    def kernel(a, b):
        return dot(a.half() if bug and a.dtype == BF16 else a, b).to(a.dtype)

    return kernel, lambda a, b: a @ b, lambda r, M, N, K: (r(M, K), r(K, N))


@case(
    "edge_values", F16, "Positions are cast to float16, so those past 2048 are rounded.", T=16, D=8
)
def rope_rounds_long_positions(bug):
    def frequencies(x):
        half = x.shape[1] // 2
        return 10000 ** (-torch.arange(half, dtype=wide(x).dtype) / half)

    def kernel(x, position):
        angle = (position.to(x.dtype) if bug else position)[:, None] * frequencies(x)
        z = torch.complex(*wide(x).chunk(2, -1)) * torch.complex(angle.cos(), angle.sin())
        return torch.cat([z.real, z.imag], -1).to(x.dtype)

    def reference(x, position):
        return rotate(x, position[:, None] * frequencies(x))

    return kernel, reference, lambda r, T, D: (r(T, 2 * D), r.ints(512, T))


# ---- a large mean, small values ----


@case(
    "edge_values",
    F32,
    "The squared distance is a.a + b.b - 2 a.b, which cancels when the mean is large.",
    M=12,
    C=10,
    D=48,
)
def codebook_distance_cancels(bug):
    def kernel(x, codes):
        a, b = wide(x), wide(codes)
        if bug:
            return (row_sum(a * a) + row_sum(b * b).mT - 2 * dot(a, b.mT)).clamp(min=0).to(x.dtype)
        return torch.cat([row_sum((a - code).square()) for code in b], 1).to(x.dtype)

    def reference(x, codes):
        return (x[:, None] - codes).square().sum(-1)

    return kernel, reference, lambda r, M, C, D: (r(M, D), r(C, D))


@case(
    "edge_values",
    BF16,
    "Epsilon is a floor on the mean square, not added to it, so rows near 0.003 come out too large.",
    M=8,
    N=72,
)
def rmsnorm_epsilon_as_floor(bug):
    def kernel(x, w):
        square = row_sum(wide(x).square()) / x.shape[-1]
        return (wide(x) * (square.clamp(min=EPS) if bug else square + EPS).rsqrt() * w).to(x.dtype)

    return kernel, rms_norm, lambda r, M, N: (r(M, N), r(N))


# ---- all-negative rows ----


@case(
    "edge_values",
    F32,
    "The atomic maximum compares float bits as integers, so all-negative rows get the lowest tile maximum.",
    M=8,
    N=96,
)
def atomic_max_on_float_bits(bug):
    def kernel(x):
        tops = torch.stack([tile.amax(1) for tile in wide(x).split(TILE, 1)])
        bits = tops.view(torch.int32 if tops.dtype == F32 else torch.int64)
        best = bits.amax(0)
        if not bug:
            best = torch.where(best < 0, bits.amin(0), best)
        return best.view(tops.dtype).to(x.dtype)

    return kernel, lambda x: x.amax(1), lambda r, M, N: (r(M, N),)


@case(
    "edge_values",
    F16,
    "The first expert's logit is cleared to 0, not -inf, so it beats a negative runner-up.",
    T=12,
    E=32,
)
def router_clears_winner_to_zero(bug):
    def kernel(logits):
        first, at = wide(logits).max(1, keepdim=True)
        second = row_max(wide(logits).scatter(1, at, 0 if bug else -INF))
        return torch.cat([first, second], 1).to(logits.dtype)

    return kernel, lambda logits: logits.topk(2).values, lambda r, T, E: (r(T, E),)


@case(
    "edge_values",
    BF16,
    "Sigmoid weights are renormalised without the 1e-20, so rows below -89 give NaN.",
    T=12,
    E=8,
)
def sigmoid_router_divides_by_zero(bug):
    def kernel(logits):
        score = 1 / (1 + (-wide(logits)).exp())
        return (score / (row_sum(score) + (0 if bug else 1e-20))).to(logits.dtype)

    def reference(logits):
        score = wide(logits).sigmoid()
        return (score / (score.sum(-1, keepdim=True) + 1e-20)).to(logits.dtype)

    return kernel, reference, lambda r, T, E: (r(T, E),)


# ---- ties ----


@case(
    "edge_values",
    F32,
    "Every logit equal to the second largest is kept, so ties route to more than two experts.",
    T=12,
    E=16,
)
def router_keeps_every_tie(bug):
    def kernel(logits):
        x, lane = wide(logits), torch.arange(logits.shape[1])
        ahead = x[:, None] > x[:, :, None]
        if not bug:
            ahead = ahead | ((x[:, None] == x[:, :, None]) & (lane < lane[:, None]))
        e = torch.where(ahead.sum(-1) < 2, (x - row_max(x)).exp(), 0)
        return (e / row_sum(e)).to(logits.dtype)

    def reference(logits):
        top, at = logits.sort(dim=1, descending=True, stable=True)
        return torch.zeros_like(logits).scatter(1, at[:, :2], top[:, :2].softmax(1))

    return kernel, reference, lambda r, T, E: (r(T, E),)


@case(
    "edge_values",
    F32,
    "Exact halves are rounded away from zero, where torch rounds them to even.",
    M=8,
    N=40,
)
def quantize_rounds_halves_away(bug):
    def kernel(x):
        y = (wide(x) * 16).clamp(-127, 127)
        whole = y.abs().floor()
        rest = y.abs() - whole
        carry = rest >= 0.5 if bug else (rest > 0.5) | ((rest == 0.5) & (whole % 2 == 1))
        return (y.sign() * (whole + carry)).to(torch.int8)

    def reference(x):
        return (x * 16).round().clamp(-127, 127).to(torch.int8)

    return kernel, reference, lambda r, M, N: (r(M, N),)


# ---- masks ----


@case(
    "edge_values",
    BF16,
    "A row whose first 32 keys are all masked, as under left padding, gives NaN.",
    Q=12,
    K=72,
    D=16,
)
def flash_attention_first_tile_masked(bug):
    def kernel(q, k, v, keep):
        top, total, result = wide(q).new_full((len(q), 1), -INF), 0, 0
        for j in range(0, len(k), TILE):
            s = dot(q, k[j : j + TILE].mT) * q.shape[1] ** -0.5
            s = s.masked_fill(~keep[:, j : j + TILE], -INF)
            new = torch.maximum(top, row_max(s))
            shift = new if bug else torch.where(new == -INF, 0, new)
            p, rescale = (s - shift).exp(), (top - shift).exp()
            total = total * rescale + row_sum(p)
            result, top = result * rescale + dot(p, v[j : j + TILE]), new
        return (result / torch.where(total == 0, 1, total)).to(q.dtype)

    def reference(q, k, v, keep):
        return torch.where(keep.any(-1, keepdim=True), attend(q, k, v, keep), 0)

    return kernel, reference, lambda r, Q, K, D: (r(Q, D), r(K, D), r(K, D), r.ints(4, Q, K) > 0)


# ---- backward: the forward pass is right on every input ----


@case(
    "edge_values",
    F16,
    "Backward multiplies by the causal mask after exp, so a large future score gives inf * 0.",
    L=20,
    D=16,
)
def attention_backward_masks_after_exp(bug):
    def softmax(q, k, mask_late=False):
        s, keep = dot(q, k.mT) * q.shape[-1] ** -0.5, causal(q, k)
        masked = s.masked_fill(~keep, -INF)
        e = (s - row_max(masked)).exp() * keep if mask_late else (masked - row_max(masked)).exp()
        return e / row_sum(e)

    def backward(do, q, k, v):
        p, dp = softmax(q, k, mask_late=bug), dot(do, v.mT)
        ds = p * (dp - row_sum(p * dp)) * q.shape[-1] ** -0.5
        return dot(ds, k), dot(ds.mT, q), dot(p.mT, do)

    op = custom_op(lambda q, k, v: dot(softmax(q, k), v).to(q.dtype), backward)
    return (
        lambda q, k, v: op(q, k, v),
        lambda q, k, v: attend(q, k, v, causal(q, k)),
        lambda r, L, D: with_grad(r(L, D), r(L, D), r(L, D)),
    )


@case(
    "edge_values",
    F32,
    "Backward gives each tied maximum the whole gradient, where amax shares it out.",
    M=10,
    N=40,
)
def max_pool_backward_repeats_ties(bug):
    def backward(dy, x):
        hit = (x == row_max(x)).to(x.dtype)
        return (dy[:, None] * hit / (1 if bug else row_sum(hit)),)

    op = custom_op(lambda x: row_max(x)[:, 0].clone(), backward)
    return lambda x: op(x), lambda x: x.amax(1), lambda r, M, N: with_grad(r(M, N))


@case(
    "edge_values",
    F32,
    "Backward recovers the normalised input as y / w, so a weight of 0 gives NaN.",
    M=10,
    N=48,
)
def rmsnorm_backward_divides_by_weight(bug):
    def forward(x, w):
        return (wide(x) * (row_sum(wide(x).square()) / x.shape[1] + EPS).rsqrt() * w).to(x.dtype)

    def backward(dy, x, w):
        unit, g = forward(x, w) / w if bug else x * rstd(x), dy * w
        return (g - unit * row_sum(g * unit) / x.shape[1]) * rstd(x), (dy * unit).sum(0)

    op = custom_op(forward, backward)
    return lambda x, w: op(x, w), rms_norm, lambda r, M, N: with_grad(r(M, N), r(N))


@case(
    "edge_values",
    F16,
    "Backward divides by the norm unguarded, so a row of zeros gets NaN, not 0.",
    M=10,
    N=40,
)
def row_norm_backward_zero_row(bug):
    def norm(x):
        return row_sum(wide(x).square()).sqrt()

    def backward(dy, x):
        length = norm(x)
        return (dy[:, None] * (x / length if bug else torch.where(length == 0, 0, x / length)),)

    op = custom_op(lambda x: norm(x)[:, 0].to(x.dtype, copy=True), backward)
    return (
        lambda x: op(x),
        lambda x: torch.linalg.vector_norm(wide(x), dim=1).to(x.dtype),
        lambda r, M, N: with_grad(r(M, N)),
    )


def cases(seed=0):
    return hidden_kernel_bugs.cases(seed, __name__)
