"""Kernel bugs that need edge values or masks, each with its fixed twin. The cases are model-labelled.

Every buggy kernel is right on the inputs given. See `hidden_kernel_bugs` for the format. The cases whose
bug is in the backward pass make inputs that require gradients.
"""

import math

import torch
import torch.nn.functional as F

from benchmarks import hidden_kernel_bugs
from benchmarks.hidden_kernel_bugs import BF16, EPS, F16, F32, INF, attend, case, custom_op, wide

LOG2E = math.log2(math.e)


def scores(q, k):
    return wide(q) @ wide(k).mT * q.shape[-1] ** -0.5


def row_sum(x):
    """Each row's sum, taken over tiles of 32 in the accumulator's type."""
    return sum(tile.sum(-1, keepdim=True) for tile in wide(x).split(32, -1))


def row_softmax(x):
    e = (wide(x) - wide(x).amax(-1, keepdim=True)).exp()
    return e / row_sum(e)


def random_mask(r, rows, columns):
    """Keeps about three quarters of the keys, and every eighth key always."""
    return (r.ints(4, rows, columns) > 0) | (torch.arange(columns) % 8 == 0)


# ---- attention ----


@case(
    "edge_values",
    F16,
    "A split whose keys are all masked, as under right padding, puts 0 / 0 into the merge.",
    Q=6,
    K=96,
    D=16,
)
def split_kv_merges_empty_split(bug):
    def kernel(q, k, v, keep):
        s = scores(q, k).masked_fill(~keep, -INF)
        tops, totals, parts = [], [], []
        for block, values in zip(s.split(32, 1), wide(v).split(32), strict=True):
            top = block.amax(1, keepdim=True)
            p = (block - torch.where(top == -INF, 0, top)).exp()
            total = p.sum(1, keepdim=True)
            tops.append(top)
            totals.append(total)
            parts.append(p / (total if bug else total.clamp(min=1)) @ values)
        tops = torch.stack(tops).clamp(min=torch.finfo(s.dtype).min)
        weights = (tops - tops.amax(0)).exp() * torch.stack(totals)
        return (weights / weights.sum(0).clamp(min=1) * torch.stack(parts)).sum(0).to(q.dtype)

    def reference(q, k, v, keep):
        return torch.where(keep.any(1, keepdim=True), attend(q, k, v, keep), 0)

    return kernel, reference, lambda r, Q, K, D: (r(Q, D), r(K, D), r(K, D), random_mask(r, Q, K))


@case(
    "edge_values",
    F16,
    "The first tile's maximum is never updated, so a later score over 11 higher overflows float16.",
    Q=12,
    K=80,
    D=16,
)
def attention_keeps_first_maximum(bug):
    def kernel(q, k, v):
        s = scores(q, k)
        top, total, result = s[:, :32].amax(1, keepdim=True), 0, 0
        for block, values in zip(s.split(32, 1), wide(v).split(32), strict=True):
            new = top if bug else torch.maximum(top, block.amax(1, keepdim=True))
            p, shrink = (block - new).exp(), (top - new).exp()
            total = total * shrink + p.sum(1, keepdim=True)
            result = result * shrink + wide(p.to(v.dtype)) @ values
            top = new
        return (result / total).to(q.dtype)

    return kernel, lambda q, k, v: attend(q, k, v), lambda r, Q, K, D: (r(Q, D), r(K, D), r(K, D))


@case(
    "edge_values",
    BF16,
    "Scaling by log2(e) turns a bias of finfo.min into -inf, so a row masked that way gives NaN.",
    Q=12,
    K=40,
    D=16,
)
def exp2_overflows_additive_mask(bug):
    def kernel(q, k, v, bias):
        s = scores(q, k) + wide(bias)
        s = (s if bug else s - s.amax(1, keepdim=True)) * LOG2E
        p = (s - s.amax(1, keepdim=True)).exp2()
        return (p / row_sum(p) @ wide(v)).to(q.dtype)

    def reference(q, k, v, bias):
        return ((scores(q, k) + wide(bias)).softmax(1) @ wide(v)).to(q.dtype)

    return kernel, reference, lambda r, Q, K, D: (r(Q, D), r(K, D), r(K, D), r(Q, K))


@case(
    "edge_values",
    BF16,
    "The normaliser lacks its epsilon, so an all-negative query, which ReLU zeroes, gives NaN.",
    Q=12,
    K=40,
    D=32,
)
def linear_attention_lacks_epsilon(bug):
    def kernel(q, k, v):
        state, total, query = 0, 0, wide(q).relu()
        for keys, values in zip(wide(k).relu().split(16), wide(v).split(16), strict=True):
            state, total = state + keys.T @ values, total + keys.sum(0)[:, None]
        return (query @ state / (query @ total + (0 if bug else EPS))).to(q.dtype)

    def reference(q, k, v):
        query, keys = wide(q).relu(), wide(k).relu()
        total = query @ keys.sum(0)[:, None]
        return (query @ (keys.T @ wide(v)) / (total + EPS)).to(q.dtype)

    return kernel, reference, lambda r, Q, K, D: (r(Q, D), r(K, D), r(K, D))


@case(
    "edge_values",
    F32,
    "The angle is reduced by a rounded 2 pi in float32, so the angles of long contexts drift.",
    T=16,
    D=12,
)
def rope_reduces_angle_coarsely(bug):
    def kernel(x, angle):
        (a, b), angle = wide(x).chunk(2, -1), wide(angle)
        if bug:
            angle = angle - math.tau * (angle / math.tau).round()
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def reference(x, angle):
        (a, b), angle = wide(x).chunk(2, -1), wide(angle).repeat(1, 2)
        return (wide(x) * angle.cos() + torch.cat([-b, a], -1) * angle.sin()).to(x.dtype)

    return kernel, reference, lambda r, T, D: (r(T, 2 * D), r(T, D))


@case(
    "edge_values",
    F32,
    "Decays are differences of one running sum, which cancel after a single huge gate.",
    H=3,
    L=16,
)
def segment_sum_subtracts_prefixes(bug):
    def kernel(gate):
        step, length = -F.softplus(wide(gate)), gate.shape[1]
        if bug:
            prefix = step.cumsum(1)
            sums = prefix[:, :, None] - prefix[:, None, :]
        else:
            sums = step.new_zeros(len(gate), length, length)
            for i in range(1, length):
                sums[:, i, :i] = sums[:, i - 1, :i] + step[:, i, None]
        return sums.exp().tril().to(gate.dtype)

    def reference(gate):
        steps = -F.softplus(wide(gate))[:, :, None].expand(-1, -1, gate.shape[1])
        return steps.tril(-1).cumsum(1).exp().tril().to(gate.dtype)

    return kernel, reference, lambda r, H, L: (r(H, L),)


# ---- sampling and routing ----


@case(
    "edge_values",
    BF16,
    "The fast exp does not clamp its exponent, so a logit about 89 below the top wraps around.",
    M=8,
    V=72,
)
def fast_exp_wraps_exponent(bug):
    def kernel(x):
        t = ((wide(x) - wide(x).amax(1, keepdim=True)) * LOG2E).clamp(min=-1e9 if bug else -127)
        whole = t.floor()
        e = ((whole.int() + 127) << 23).view(F32) * (t - whole).exp2()
        return (e / row_sum(e)).to(x.dtype)

    return kernel, lambda x: x.softmax(1), lambda r, M, V: (r(M, V),)


@case(
    "edge_values",
    F16,
    "A greedy request's temperature of 0 is not replaced by 1, so its row gives NaN.",
    B=8,
    V=72,
)
def sampler_divides_by_zero_temperature(bug):
    def kernel(logits, temperature):
        t = wide(temperature)[:, None]
        t = t if bug else torch.where(t < EPS, 1, t)
        return row_softmax(wide(logits) / t).to(logits.dtype)

    def reference(logits, temperature):
        t = wide(temperature).masked_fill(wide(temperature) < EPS, 1)
        return (wide(logits) / t[:, None]).softmax(1).to(logits.dtype)

    return kernel, reference, lambda r, B, V: (r(B, V), r(B).abs() + 0.5)


@case(
    "edge_values",
    F16,
    "Top-p does not always keep the best token, so a row whose top probability is over 0.9 is emptied.",
    B=8,
    V=72,
)
def top_p_drops_dominant_token(bug):
    def kernel(logits):
        p, order = wide(logits).softmax(1).sort(dim=1, descending=True, stable=True)
        keep = p.cumsum(1) <= 0.9
        if not bug:
            keep[:, 0] = True
        return torch.zeros_like(p).scatter(1, order, p * keep).to(logits.dtype)

    def reference(logits):
        p = wide(logits).softmax(1)
        ranked, order = p.sort(dim=1, descending=True, stable=True)
        drop = (ranked.cumsum(1) > 0.9) & (torch.arange(p.shape[1]) > 0)
        return p.masked_fill(drop.gather(1, order.argsort(1)), 0).to(logits.dtype)

    return kernel, reference, lambda r, B, V: (r(B, V),)


@case(
    "edge_values",
    F32,
    "The top-k pivot gets only 30 bisection steps, so a token banned with -1e9 lets extra tokens in.",
    B=8,
    V=72,
)
def top_k_bisection_stops_early(bug):
    def kernel(logits):
        x, k = wide(logits), min(8, logits.shape[1])

        def enough(pivot):
            return (x >= pivot).sum(1, keepdim=True) >= k

        low = x.amin(1, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
        high = x.amax(1, keepdim=True)
        low = torch.where(enough(high), high, low)
        for _ in range(30 if bug else 2200):  # 2200 halvings exhaust even float64
            middle = torch.where(
                low.sign() == high.sign(), low + (high - low) / 2, (low + high) / 2
            )
            if not ((low < middle) & (middle < high)).any():
                break
            rise = enough(middle)
            low, high = torch.where(rise, middle, low), torch.where(rise, high, middle)
        return row_softmax(x.masked_fill(x < low, -INF)).to(logits.dtype)

    def reference(logits):
        pivot = logits.topk(min(8, logits.shape[1])).values[:, -1:]
        return logits.masked_fill(logits < pivot, -INF).softmax(1)

    return kernel, reference, lambda r, B, V: (r(B, V),)


@case(
    "edge_values",
    F32,
    "A rank counts only the larger scores, so tied experts share one slot and leave another unwritten.",
    T=10,
    E=16,
)
def rank_sort_collides_on_ties(bug):
    def kernel(x):
        ids = torch.arange(x.shape[1])
        ahead = x[:, None, :] > x[:, :, None]
        if not bug:
            ahead = ahead | ((x[:, None, :] == x[:, :, None]) & (ids < ids[:, None]))
        order = torch.zeros(x.shape, dtype=torch.long)
        return order.scatter_reduce(1, ahead.sum(2), ids.expand(x.shape), "amax")

    return (
        kernel,
        lambda x: x.argsort(dim=1, descending=True, stable=True),
        lambda r, T, E: (r(T, E),),
    )


@case(
    "edge_values",
    BF16,
    "Experts of losing groups score 0, not -inf, so they win when the bias makes all scores negative.",
    T=12,
    E=8,
)
def grouped_routing_masks_with_zero(bug):
    def kernel(logits, bias):
        s = wide(logits).sigmoid() + wide(bias)
        group = s.amax(2).argmax(1, keepdim=True)
        losing = torch.arange(s.shape[1]) != group
        s, chosen = s.masked_fill(losing[:, :, None], 0 if bug else -INF).flatten(1), []
        for _ in range(min(2, logits.shape[2])):
            chosen.append(s.argmax(1, keepdim=True))
            s = s.scatter(1, chosen[-1], -INF)
        return torch.cat(chosen, 1)

    def reference(logits, bias):
        s = wide(logits).sigmoid() + wide(bias)
        group = s.amax(2).argmax(1)
        order = s[torch.arange(len(s)), group].argsort(dim=1, descending=True, stable=True)
        return group[:, None] * s.shape[2] + order[:, :2]

    return kernel, reference, lambda r, T, E: (r(T, 4, E), r(4, E) / 10)


# ---- pooling, quantisation and clipping ----


@case(
    "edge_values",
    F16,
    "The sum is stored in float16 before the division, so a mean over 65504 / L gives inf.",
    B=3,
    L=128,
    D=12,
)
def mean_pool_stores_half_sum(bug):
    def kernel(x):
        total = row_sum(x.mT)[..., 0]
        return ((wide(total.to(x.dtype)) if bug else total) / x.shape[1]).to(x.dtype)

    return kernel, lambda x: wide(x).mean(1).to(x.dtype), lambda r, B, L, D: (r(B, L, D),)


@case(
    "edge_values",
    BF16,
    "It takes the mask's count less 1 for the last token's place, which is wrong under left padding.",
    B=6,
    L=20,
    D=16,
)
def last_token_assumes_right_padding(bug):
    def kernel(x, keep):
        ends = keep.sum(1) if bug else (keep * torch.arange(1, x.shape[1] + 1)).amax(1)
        return torch.where(ends[:, None] > 0, x[torch.arange(len(x)), (ends - 1).clamp(min=0)], 0)

    def reference(x, keep):
        last = x.shape[1] - 1 - keep.flip(1).int().argmax(1)
        return x[torch.arange(len(x)), last].masked_fill(~keep.any(1, keepdim=True), 0)

    return kernel, reference, lambda r, B, L, D: (r(B, L, D), torch.arange(L) <= r.ints(L, B, 1))


@case(
    "edge_values",
    F16,
    "The uint8 range is not widened to hold 0, so a row of one sign clamps its zero point and saturates.",
    M=8,
    N=64,
)
def asymmetric_quant_range_omits_zero(bug):
    def kernel(x):
        tiles = wide(x).split(32, 1)
        low = high = tiles[0][:, :1] if bug else torch.zeros_like(tiles[0][:, :1])
        for tile in tiles:
            low = torch.minimum(low, tile.amin(1, keepdim=True))
            high = torch.maximum(high, tile.amax(1, keepdim=True))
        scale = ((high - low) / 255).clamp(min=1e-10)
        zero = (-low / scale).round().clamp(0, 255)
        codes = torch.cat([((tile / scale).round() + zero).clamp(0, 255) for tile in tiles], 1)
        return ((codes - zero) * scale).to(x.dtype)

    def reference(x):
        low, high = wide(x).aminmax(dim=1, keepdim=True)
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / 255).clamp(min=1e-10)
        zero = (-low / scale).round().clamp(0, 255)
        return ((((wide(x) / scale).round() + zero).clamp(0, 255) - zero) * scale).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N),)


@case(
    "edge_values",
    F32,
    "The clipping factor is not capped at 1, so a gradient whose norm is under 1 is scaled up.",
    M=8,
    N=48,
)
def clip_scales_small_gradient_up(bug):
    def kernel(grad):
        factor = 1 / (row_sum(wide(grad).square()).sum().sqrt() + 1e-6)
        return (wide(grad) * (factor if bug else factor.clamp(max=1))).to(grad.dtype)

    def reference(grad):
        norm = wide(grad).square().sum().sqrt()
        return (wide(grad) / (norm + 1e-6).clamp(min=1)).to(grad.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N),)


# ---- backward: the forward pass is right on all values ----


@case(
    "edge_values",
    BF16,
    "Backward takes exp(-x) * sigmoid(x) for 1 - sigmoid(x), so a gate below -89 gives NaN.",
    M=8,
    N=48,
)
def silu_backward_overflows(bug):
    def backward(dy, x):
        s = x.sigmoid()
        rest = (-x).exp() * s if bug else 1 - s
        return (dy * (s * (1 + x * rest)),)

    op = custom_op(lambda x: (wide(x) * wide(x).sigmoid()).to(x.dtype), backward)
    return lambda x: op(x), lambda x: F.silu(x), lambda r, M, N: (r(M, N).requires_grad_(),)


@case(
    "edge_values",
    BF16,
    "The mean is saved for backward in bfloat16, so the gradients are wrong when the mean is large.",
    M=10,
    N=96,
)
def layernorm_saves_rounded_mean(bug):
    def statistics(x):
        first = x[:, :1]
        mean = first + row_sum(x - first) / x.shape[1]
        return mean, torch.rsqrt(row_sum((x - mean).square()) / x.shape[1] + EPS)

    def forward(x, w):
        mean, scale = statistics(wide(x))
        return ((wide(x) - mean) * scale * w).to(x.dtype)

    def kernel(x, w):
        dtype = x.dtype

        def backward(dy, x, w):
            mean, scale = statistics(x)
            unit, g = (x - (wide(mean.to(dtype)) if bug else mean)) * scale, dy * w
            dx = (g - (row_sum(g) + unit * row_sum(g * unit)) / x.shape[1]) * scale
            return dx, (dy * unit).sum(0)

        return custom_op(forward, backward)(x, w)

    def reference(x, w):
        centred = wide(x) - wide(x).mean(1, keepdim=True)
        return (F.layer_norm(centred, x.shape[1:], eps=EPS) * w).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N).requires_grad_(), r(N).requires_grad_())


@case(
    "edge_values",
    F32,
    "On a fully masked row the saved log-sum-exp rounds to the mask value, so dv gets weights of 1, not 1 / K.",
    Q=12,
    K=24,
    D=16,
)
def attention_backward_loses_log_sum(bug):
    def masked(q, k, keep):
        s = scores(q, k)
        return s.masked_fill(~keep, torch.finfo(s.dtype).min)

    def forward(q, k, v, keep):
        return (row_softmax(masked(q, k, keep)) @ wide(v)).to(q.dtype)

    def backward(do, q, k, v, keep):
        s = masked(q, k, keep)
        top = s.amax(1, keepdim=True)
        log_sum = row_sum((s - top).exp()).log()
        p, dp = (s - (top + log_sum) if bug else (s - top) - log_sum).exp(), do @ v.T
        ds = (p * (dp - row_sum(p * dp))).masked_fill(~keep, 0) * q.shape[1] ** -0.5
        return ds @ k, ds.T @ q, p.T @ do, None

    def reference(q, k, v, keep):
        return (masked(q, k, keep).softmax(1) @ wide(v)).to(q.dtype)

    def make(r, Q, K, D):
        return (*(r(n, D).requires_grad_() for n in (Q, K, K)), random_mask(r, Q, K))

    op = custom_op(forward, backward)
    return lambda q, k, v, keep: op(q, k, v, keep), reference, make


@case(
    "edge_values",
    F32,
    "Backward of the total variation distance gives equal entries the slope -0.5, where torch gives 0.",
    T=10,
    V=48,
)
def total_variation_slope_at_ties(bug):
    def forward(p, q):
        return (row_sum((wide(p) - wide(q)).abs())[:, 0] / 2).to(p.dtype)

    def backward(dy, p, q):
        dp = dy[:, None] * (torch.where(p > q, 0.5, -0.5) if bug else (p - q).sign() / 2)
        return dp, -dp

    op = custom_op(forward, backward)
    return (
        lambda p, q: op(p, q),
        lambda p, q: ((wide(p) - wide(q)).abs().sum(1) / 2).to(p.dtype),
        lambda r, T, V: (r(T, V).requires_grad_(), r(T, V).requires_grad_()),
    )


def cases(seed=0):
    return hidden_kernel_bugs.cases(seed, __name__)
