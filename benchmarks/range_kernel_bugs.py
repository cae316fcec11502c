"""A third set of kernel bugs that need edge values, each with its fixed twin. It is model-labelled.

Every buggy kernel is right on the inputs given. See `hidden_kernel_bugs` for the format.
"""

import torch
import torch.nn.functional as F

from benchmarks import hidden_kernel_bugs
from benchmarks.hidden_kernel_bugs import BF16, EPS, F16, F32, INF, attend, case, custom_op, wide


def scores(q, k):
    return wide(q) @ wide(k).mT * q.shape[-1] ** -0.5


# ---- losses ----


@case(
    "edge_values",
    F32,
    "BCE does not clamp its logarithms, so a probability of exactly 0 or 1 gives inf or NaN.",
    M=8,
    N=40,
)
def bce_takes_log_of_zero(bug):
    def kernel(p, target):
        log_p, log_q = p.log(), (-p).log1p()
        if not bug:
            log_p, log_q = log_p.clamp(min=-100), log_q.clamp(min=-100)
        return -(target * log_p + (1 - target) * log_q)

    return (
        kernel,
        lambda p, target: F.binary_cross_entropy(p, target, reduction="none"),
        lambda r, M, N: (r(M, N).sigmoid(), r.ints(2, M, N).float()),
    )


@case(
    "edge_values",
    BF16,
    "The entropy multiplies p by a logit of -inf, so a banned token gives NaN.",
    T=10,
    V=72,
)
def entropy_of_banned_tokens(bug):
    def kernel(logits):
        shifted = wide(logits) - wide(logits).amax(1, keepdim=True)
        e = shifted.exp()
        terms = e * shifted if bug else torch.where(e > 0, e * shifted, 0)
        return (e.sum(1).log() - terms.sum(1) / e.sum(1)).to(logits.dtype)

    def reference(logits):
        return torch.special.entr(wide(logits).softmax(1)).sum(1).to(logits.dtype)

    return kernel, reference, lambda r, T, V: (r(T, V),)


@case(
    "edge_values",
    F32,
    "The masked mean divides by a count of 0 when a whole micro-batch is padding.",
    B=6,
    L=40,
)
def masked_loss_of_an_empty_batch(bug):
    def kernel(loss, keep):
        count = keep.sum()
        return (loss * keep).sum() / (count if bug else count.clamp(min=1))

    def reference(loss, keep):
        return loss[keep].sum() / max(int(keep.sum()), 1)

    return kernel, reference, lambda r, B, L: (r(B, L).abs(), r.ints(4, B, L) > 0)


@case(
    "edge_values",
    F32,
    "A label of -100 is not skipped, and wraps around to another class.",
    T=16,
    V=128,
)
def cross_entropy_reads_the_ignored_label(bug):
    def kernel(logits, target):
        losses = logits.logsumexp(1) - logits[torch.arange(len(logits)), target]
        return losses if bug else torch.where(target == -100, 0, losses)

    return (
        kernel,
        lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
        lambda r, T, V: (r(T, V), r.ints(V, T)),
    )


@case(
    "edge_values",
    F32,
    "The DPO loss is -log(sigmoid(margin)), so a margin below -104 gives inf.",
    B=48,
)
def dpo_logs_a_sigmoid(bug):
    def kernel(chosen, rejected):
        margin = chosen - rejected
        if bug:
            return (1 + (-margin).exp()).log()
        return (-margin).clamp(min=0) + (-margin.abs()).exp().log1p()

    return (
        kernel,
        lambda chosen, rejected: -F.logsigmoid(chosen - rejected),
        lambda r, B: (r(B), r(B)),
    )


# ---- attention and positions ----


@case(
    "edge_values",
    BF16,
    "ALiBi's distances are int16, so keys more than 32767 tokens back wrap around.",
    H=4,
    K=48,
)
def alibi_distance_wraps(bug):
    def kernel(slopes, query_position, key_position):
        distance = query_position - key_position
        distance = distance.to(torch.int16) if bug else distance
        return (-wide(slopes)[:, None] * distance).to(slopes.dtype)

    def reference(slopes, query_position, key_position):
        return (wide(slopes)[:, None] * (key_position - query_position)).to(slopes.dtype)

    return kernel, reference, lambda r, H, K: (r(H).abs(), torch.tensor([K]), torch.arange(K))


@case(
    "edge_values",
    F32,
    "The cosine table has 8192 rows and the position is clamped to it.",
    T=16,
    D=8,
)
def rope_table_is_too_short(bug):
    def angles(position, width):
        return position[:, None].double() * 10000 ** (-torch.arange(width).double() / width)

    def kernel(x, position):
        position = position.clamp(max=8191) if bug else position
        angle = angles(position, x.shape[1] // 2)
        turn = torch.polar(torch.ones_like(angle), angle)
        z = torch.complex(*x.double().chunk(2, 1)) * turn
        return torch.cat([z.real, z.imag], 1).to(x.dtype)

    def reference(x, position):
        angle, (a, b) = angles(position, x.shape[1] // 2), x.chunk(2, 1)
        cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 1)

    return kernel, reference, lambda r, T, D: (r(T, 2 * D), r.ints(1024, T))


@case(
    "edge_values",
    F16,
    "A tile is skipped when its first key is masked, which left padding breaks.",
    Q=9,
    K=72,
    D=16,
)
def attention_skips_tile_by_first_key(bug):
    def kernel(q, k, v, keep):
        if bug:
            keep = torch.cat([tile & tile[:, :1] for tile in keep.split(16, 1)], 1)
        p = scores(q, k).masked_fill(~keep, -INF).softmax(1).nan_to_num()
        return (p @ wide(v)).to(q.dtype)

    def reference(q, k, v, keep):
        return torch.where(keep.any(1, keepdim=True), attend(q, k, v, keep), 0)

    def make(r, Q, K, D):
        return r(Q, D), r(K, D), r(K, D), torch.arange(K) <= r.ints(K, Q, 1)

    return kernel, reference, make


@case(
    "edge_values",
    F32,
    "Merging two attention states takes -inf minus -inf when both are empty.",
    T=12,
    D=16,
)
def merge_of_two_empty_states(bug):
    def kernel(out, lse):
        top = lse.amax(1, keepdim=True)
        weights = (lse - (top if bug else top.nan_to_num(neginf=0))).exp()
        return (weights[..., None] * out).sum(1) / weights.sum(1, keepdim=True).clamp(min=1)

    def reference(out, lse):
        return (lse.softmax(1).nan_to_num()[..., None] * out).sum(1)

    return kernel, reference, lambda r, T, D: (r(T, 2, D), r(T, 2))


@case(
    "edge_values",
    BF16,
    "The soft cap's tanh comes from exp(2x), so a score over 44 times the cap gives NaN.",
    Q=12,
    K=40,
)
def softcap_overflows(bug):
    def kernel(s):
        z = wide(s) / 30
        tanh = ((2 * z).exp() - 1) / ((2 * z).exp() + 1) if bug else z.tanh()
        return (30 * tanh).softmax(1).to(s.dtype)

    def reference(s):
        return (30 * (wide(s) / 30).tanh()).softmax(1).to(s.dtype)

    return kernel, reference, lambda r, Q, K: (r(Q, K),)


# ---- norms and optimisers ----


@case(
    "edge_values",
    F16,
    "The residual sum is stored in float16 before the norm, so two large terms give inf.",
    M=8,
    N=64,
)
def add_norm_overflows_the_residual(bug):
    def kernel(x, residual):
        h = wide(x + residual) if bug else wide(x) + wide(residual)
        return (h * (h.square().mean(1, keepdim=True) + EPS).rsqrt()).to(x.dtype)

    def reference(x, residual):
        return F.rms_norm(wide(x) + wide(residual), x.shape[1:], eps=EPS).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N), r(M, N))


@case(
    "edge_values",
    F32,
    "Advantages are divided by the group's deviation with no epsilon, so equal rewards give NaN.",
    G=12,
    N=8,
)
def advantages_of_equal_rewards(bug):
    def kernel(rewards):
        centred = rewards - rewards.mean(1, keepdim=True)
        deviation = centred.square().mean(1, keepdim=True).sqrt()
        return centred / (deviation if bug else deviation.clamp(min=1e-4))

    def reference(rewards):
        deviation, mean = torch.std_mean(rewards, 1, correction=0, keepdim=True)
        return (rewards - mean) / deviation.clamp(min=1e-4)

    return kernel, reference, lambda r, G, N: (r(G, N),)


@case(
    "edge_values",
    F32,
    "Adam's epsilon is inside the root, which matters once the second moment is tiny.",
    N=200,
)
def adam_epsilon_inside_the_root(bug):
    def kernel(m, v):
        return m * (v + 1e-8).rsqrt() if bug else m / (v.sqrt() + 1e-8)

    return kernel, lambda m, v: m / (v.sqrt() + 1e-8), lambda r, N: (r(N), r(N).square() + 0.5)


@case(
    "edge_values",
    BF16,
    "Lion's update takes the sign of 0 as 1, so a frozen parameter drifts.",
    M=8,
    N=48,
)
def lion_moves_on_zero_gradient(bug):
    def kernel(grad, momentum):
        blend = 0.9 * wide(momentum) + 0.1 * wide(grad)
        return (torch.where(blend < 0, -1.0, 1.0) if bug else blend.sign()).to(grad.dtype)

    def reference(grad, momentum):
        return (0.9 * wide(momentum) + 0.1 * wide(grad)).sign().to(grad.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N), r(M, N))


# ---- quantisation and sampling ----


@case(
    "edge_values",
    BF16,
    "The per-tensor scale is 0 for an idle expert's zeros, which gives NaN.",
    M=8,
    N=48,
)
def per_tensor_scale_of_zeros(bug):
    def kernel(x):
        peak = wide(x).abs().max()
        return (wide(x) * (448 / (peak if bug else peak.clamp(min=1e-12)))).to(x.dtype)

    def reference(x):
        return (wide(x) / (wide(x).abs().max().clamp(min=1e-12) / 448)).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N),)


@case(
    "edge_values",
    F32,
    "A value on a bucket's edge goes to the upper bucket, where torch takes the lower.",
    M=8,
    N=64,
)
def bucketize_takes_the_other_edge(bug):
    edges = torch.tensor([-1.25, -0.75, -0.25, 0.25, 0.75, 1.25])

    def kernel(x):
        return (x[..., None] >= edges if bug else x[..., None] > edges).sum(-1)

    return kernel, lambda x: torch.bucketize(x, edges.to(x.dtype)), lambda r, M, N: (r(M, N),)


@case(
    "edge_values",
    F32,
    "The argmax starts from -1e4, so a row of lower scores returns index 0.",
    B=9,
    V=72,
)
def argmax_starts_too_high(bug):
    def kernel(scores):
        best = torch.full((len(scores),), -1e4 if bug else -INF)
        index = torch.zeros(len(scores), dtype=torch.long)
        for start in range(0, scores.shape[1], 32):
            top, at = scores[:, start : start + 32].max(1)
            index, best = torch.where(top > best, start + at, index), torch.maximum(top, best)
        return index

    return kernel, lambda scores: scores.argmax(1), lambda r, B, V: (r(B, V),)


# ---- backward: the forward pass is right on all values ----


@case(
    "edge_values",
    F32,
    "Backward of the distance divides by it, so a pair of equal points gives NaN.",
    M=12,
    D=24,
)
def distance_backward_of_equal_points(bug):
    def forward(a, b):
        return (a - b).square().sum(1).sqrt()

    def backward(dy, a, b):
        distance = forward(a, b)[:, None]
        da = dy[:, None] * (a - b) / (distance if bug else torch.where(distance == 0, 1, distance))
        return da, -da

    op = custom_op(forward, backward)
    return (
        lambda a, b: op(a, b),
        lambda a, b: torch.linalg.vector_norm(a - b, dim=1),
        lambda r, M, D: (r(M, D).requires_grad_(), r(M, D).requires_grad_()),
    )


@case(
    "edge_values",
    F32,
    "Backward of the product divides by each factor, so one factor of 0 gives NaN.",
    M=16,
    N=6,
)
def product_backward_divides(bug):
    def backward(dy, x):
        if bug:
            return (dy[:, None] * x.prod(1, keepdim=True) / x,)
        others = torch.where(torch.eye(x.shape[1], dtype=torch.bool), 1, x[:, None]).prod(2)
        return (dy[:, None] * others,)

    op = custom_op(lambda x: x.prod(1), backward)
    return lambda x: op(x), lambda x: x.prod(1), lambda r, M, N: (r(M, N).requires_grad_(),)


@case("edge_values", BF16, "Backward of ReLU6 lets the gradient through above 6.", M=8, N=48)
def relu6_backward_ignores_the_cap(bug):
    def backward(dy, x):
        return (dy * (x > 0 if bug else (x > 0) & (x < 6)),)

    op = custom_op(lambda x: x.clamp(0, 6), backward)
    return lambda x: op(x), lambda x: F.relu6(x), lambda r, M, N: (r(M, N).requires_grad_(),)


def cases(seed=0):
    return hidden_kernel_bugs.cases(seed, __name__)
