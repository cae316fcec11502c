"""48 more kernel bugs, 8 in each family, each with its fixed twin. The cases are model-labelled.

They were written without reading or running `check_kernel`. The format is that of `hidden_kernel_bugs`:
each builder takes `bug` and returns (kernel, reference, make). In the families `layout`, `edge_sizes` and
`edge_values`, the buggy kernel is right on the inputs given. See `cases(seed)`.
"""

import math

import torch
import torch.nn.functional as F

from benchmarks import hidden_kernel_bugs
from benchmarks.hidden_kernel_bugs import (
    BF16,
    F16,
    F32,
    INF,
    case,
    custom_op,
    load,
    offsets,
    rms_norm,
    rotate,
    rstd,
    store,
    up,
    wide,
)


def tiles(n, tile):
    return [slice(start, min(start + tile, n)) for start in range(0, n, tile)]


def dense_strides(x):
    return tuple(math.prod(x.shape[d + 1 :]) for d in range(x.ndim))


def tiled_sum(x, tile=32):
    """The sum over the last dimension, in the accumulator's type."""
    total = wide(x.new_zeros(x.shape[:-1]))
    for part in tiles(x.shape[-1], tile):
        total = total + wide(x[..., part]).sum(-1)
    return total


def tiled_dot(a, b, tile=16):
    """a @ b, in the accumulator's type."""
    total = wide(a[..., :0]) @ wide(b[..., :0, :])
    for part in tiles(a.shape[-1], tile):
        total = total + wide(a[..., part]) @ wide(b[..., part, :])
    return total


def log_softmax(x):
    if not x.shape[-1]:
        return wide(x)
    shifted = wide(x) - wide(x).amax(-1, keepdim=True)
    return shifted - tiled_sum(shifted.exp())[..., None].log()


def flash(q, k, v, mask=lambda s, part: s):
    """Attention with an online softmax over tiles of keys. `mask` edits a tile of scores."""
    scaled = wide(q) / math.sqrt(max(q.shape[-1], 1))
    top = scaled.new_full((*q.shape[:-1], 1), torch.finfo(scaled.dtype).min)
    total, result = torch.zeros_like(top), scaled.new_zeros(*q.shape[:-1], v.shape[-1])
    for part in tiles(k.shape[-2], 16):
        s = mask(scaled @ wide(k[..., part, :]).mT, part)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, shrink = (s - new).exp(), (top - new).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        result, top = result * shrink + p @ wide(v[..., part, :]), new
    return (result / torch.where(total == 0, 1, total)).to(q.dtype)


def plain_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


# ---- forward: wrong on the inputs given ----


@case("forward", F32, "Epsilon is added to the standard deviation, not the variance.", B=3, L=20)
def instance_norm_eps_outside_root(bug):
    def kernel(x):
        centred = x - tiled_sum(x)[..., None] / x.shape[-1]
        variance = tiled_sum(centred.square())[..., None] / x.shape[-1]
        return centred / (variance.sqrt() + 1e-3 if bug else (variance + 1e-3).sqrt())

    return kernel, lambda x: F.instance_norm(x, eps=1e-3), lambda r, B, L: (r(B, 4, L),)


@case("forward", F32, "The running variance is updated with the count M, not M - 1.", M=200, C=12)
def running_variance_is_biased(bug):
    def kernel(x, running):
        if len(x) < 2:
            raise ValueError("a variance needs two rows")
        centred = x - tiled_sum(x.T) / len(x)
        return 0.9 * running + 0.1 * tiled_sum(centred.square().T) / (len(x) - (0 if bug else 1))

    return (
        kernel,
        lambda x, running: 0.9 * running + 0.1 * x.var(0),
        lambda r, M, C: (r(M, C), r(C).abs()),
    )


@case("forward", BF16, "The mean loss counts the ignored token in its divisor.", T=24, V=40)
def mean_loss_counts_ignored_tokens(bug):
    def kernel(logits, target):
        live = target != -100
        loss = -log_softmax(logits).gather(1, torch.where(live, target, 0)[:, None])[:, 0]
        count = len(target) if bug else live.sum()
        return (tiled_sum(torch.where(live, loss, 0)) / count).to(logits.dtype)

    def make(r, T, V):
        target = r.ints(V, T)
        target[1:2] = -100
        return r(T, V), target

    return kernel, lambda logits, target: F.cross_entropy(logits.float(), target).to(logits), make


@case("forward", F16, "The cast to int8 truncates where it should round to nearest.", M=12, N=72)
def int8_quantiser_truncates(bug):
    def kernel(x):
        top = torch.stack([block.abs().amax(1) for block in x.float().split(32, 1)]).amax(0)
        scale, codes = top.clamp(min=1e-8)[:, None] / 127, x.new_empty(x.shape, dtype=torch.int8)
        for part in tiles(x.shape[1], 32):
            steps = x[:, part].float() / scale
            codes[:, part] = (steps if bug else steps.round()).clamp(-127, 127).to(torch.int8)
        return codes, scale

    def reference(x):
        scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        return (x.float() / scale).round().clamp(-127, 127).to(torch.int8), scale

    return kernel, reference, lambda r, M, N: (r(M, N),)


@case(
    "forward",
    BF16,
    "The power-of-two fp8 scale is chosen for a maximum of 512, not 448, so a few peaks saturate.",
    M=48,
    N=32,
)
def fp8_scale_lets_peaks_saturate(bug):
    def kernel(x):
        mantissa, exponent = torch.frexp(x.float().abs().amax(1, keepdim=True).clamp(min=1e-4))
        scale = torch.exp2((exponent - 9 + (0 if bug else (mantissa > 0.875).int())).float())
        codes = (x.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * scale).to(x.dtype)

    def reference(x):
        top = x.double().abs().amax(1, keepdim=True).clamp(min=1e-4)
        scale = (2 ** (top / 448).log2().ceil()).float()
        return ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N),)


@case(
    "forward", F16, "The two 4-bit weights of each byte are unpacked in the wrong order.", M=8, N=20
)
def int4_nibbles_swapped(bug):
    def kernel(packed, scale):
        lane = torch.arange(2 * packed.shape[1])
        shift = 4 * (1 - lane % 2 if bug else lane % 2)
        codes = (packed[:, lane // 2].int() >> shift) & 15
        return ((codes - 8) * wide(scale)[:, None]).to(scale.dtype)

    def reference(packed, scale):
        codes = torch.stack([packed % 16, packed // 16], -1).flatten(1)
        return (codes.to(scale.dtype) - 8) * scale[:, None]

    return kernel, reference, lambda r, M, N: (r.ints(256, M, N).to(torch.uint8), r(M))


@case("forward", BF16, "Query head h reads KV head h % H, not h // group.", H=2, L=20, D=16)
def grouped_heads_mapped_by_modulo(bug):
    def kernel(q, k, v):
        head = torch.arange(len(q))
        source = head % len(k) if bug else head // max(len(q) // max(len(k), 1), 1)
        return flash(q, k[source], v[source])

    def reference(q, k, v):
        group = len(q) // len(k)
        return plain_attention(q, k.repeat_interleave(group, 0), v.repeat_interleave(group, 0))

    return kernel, reference, lambda r, H, L, D: (r(2 * H, L, D), r(H, L, D), r(H, L, D))


@case("forward", F16, "The sliding window holds 33 keys, not 32.", L=40, D=16)
def sliding_window_one_too_wide(bug):
    def kernel(q, k, v):
        def mask(s, part):
            back = torch.arange(len(q))[:, None] - torch.arange(len(k))[part]
            return torch.where((back >= 0) & (back <= 32 if bug else back < 32), s, -INF)

        return flash(q, k, v, mask)

    def reference(q, k, v):
        keep = torch.ones(len(q), len(k), dtype=torch.bool).tril().triu(-31)
        return F.scaled_dot_product_attention(q, k, v, keep)

    return kernel, reference, lambda r, L, D: (r(L, D), r(L, D), r(L, D))


# ---- backward: the forward pass is right ----


@case("backward", F32, "Repeated ids overwrite each other's gradient rows.", T=20, V=30, D=12)
def embedding_gradient_not_accumulated(bug):
    def backward(dy, table, ids):
        grad = torch.zeros_like(table)
        for row, token in zip(dy, ids.tolist(), strict=False):
            grad[token] = row if bug else grad[token] + row
        return grad, None

    op = custom_op(lambda table, ids: table.index_select(0, ids), backward)
    return (
        lambda table, ids: op(table, ids),
        lambda table, ids: F.embedding(ids, table),
        lambda r, T, V, D: (r(V, D), r.ints(V, T)),
    )


@case("backward", F16, "Backward takes the soft cap of 30 for the identity.", M=12, N=56)
def softcap_gradient_skips_tanh(bug):
    op = custom_op(
        lambda x: (torch.tanh(wide(x) * (1 / 30)) * 30).to(x.dtype),
        lambda dy, x: (dy if bug else dy / torch.cosh(x / 30).square(),),
    )
    return (
        lambda x: op(x),
        lambda x: (30 * torch.tanh(wide(x) / 30)).to(x.dtype),
        lambda r, M, N: (r(M, N),),
    )


@case("backward", BF16, "Backward rotates dy by the angle, not by its negative.", T=14, D=12)
def rope_gradient_rotates_forward(bug):
    def angles(x):
        half = x.shape[1] // 2
        return torch.arange(len(x))[:, None] * 10000 ** (-torch.arange(half) / max(half, 1))

    def reference(x):
        angle, (a, b) = angles(x).repeat(1, 2), x.chunk(2, -1)
        return (x * angle.cos() + torch.cat([-b, a], -1) * angle.sin()).to(x.dtype)

    op = custom_op(
        lambda x: rotate(x, angles(x)), lambda dy, x: (rotate(dy, angles(x) * (1 if bug else -1)),)
    )
    return lambda x: op(x), reference, lambda r, T, D: (r(T, 2 * D),)


@case("backward", BF16, "The bias gradient drops the last M % 16 rows.", M=33, N=20, K=24)
def linear_bias_gradient_drops_rows(bug):
    def backward(dy, x, w, b):
        rows = len(dy) // 16 * 16 if bug else len(dy)
        return tiled_dot(dy, w), tiled_dot(dy.T, x), tiled_sum(dy[:rows].T, 16)

    op = custom_op(lambda x, w, b: (tiled_dot(x, w.T) + b).to(x.dtype), backward)
    return (
        lambda x, w, b: op(x, w, b),
        lambda x, w, b: F.linear(x, w, b),
        lambda r, M, N, K: (r(M, K), r(N, K), r(N)),
    )


@case("backward", F32, "Backward assumes that the gradient of the scalar loss is 1.", M=10, N=36)
def huber_loss_ignores_upstream_gradient(bug):
    def forward(x, y):
        gap = (x - y).abs().flatten()
        near = gap.clamp(max=1)
        return tiled_sum(near * (gap - near / 2), 128) / x.numel()

    def backward(dy, x, y):
        grad = (x - y).clamp(-1, 1) / x.numel() * (1 if bug else dy)
        return grad, -grad

    op = custom_op(forward, backward)
    return (
        lambda x, y: op(x, y),
        lambda x, y: F.huber_loss(x, y),
        lambda r, M, N: (r(M, N), r(M, N)),
    )


@case("backward", BF16, "The gradient of x is masked but not divided by 1 - p = 0.95.", M=12, N=48)
def dropout_gradient_not_rescaled(bug):
    op = custom_op(
        lambda x, skip, keep: (torch.where(keep, wide(x) * (1 / 0.95), 0) + skip).to(x.dtype),
        lambda dy, x, skip, keep: (torch.where(keep, dy if bug else dy / 0.95, 0), dy, None),
    )
    return (
        lambda x, skip, keep: op(x, skip, keep),
        lambda x, skip, keep: x * keep / 0.95 + skip,
        lambda r, M, N: (r(M, N), r(M, N), r.ints(20, M, N) > 0),
    )


@case("backward", F32, "The derivative of the cubic term lacks its factor of 3.", M=12, N=44)
def tanh_gelu_cubic_derivative(bug):
    c = 2 * math.sqrt(2 / math.pi)

    def backward(dy, x):
        x = x.clamp(-20, 20)
        z, slope = c * x * (1 + 0.044715 * x * x), c * (1 + (1 if bug else 3) * 0.044715 * x * x)
        return (dy * z.sigmoid() * (1 + x * (-z).sigmoid() * slope),)

    op = custom_op(lambda x: x * torch.sigmoid(c * x * (1 + 0.044715 * x * x)), backward)
    return lambda x: op(x), lambda x: F.gelu(x, approximate="tanh"), lambda r, M, N: (r(M, N),)


@case("backward", F16, "The gate's gradient uses the state after the step, not before.", T=12, D=16)
def gated_scan_gradient_uses_new_state(bug):
    def states(gate, x):
        h, decay = wide(x.new_zeros(len(x) + 1, x.shape[1])), wide(gate).sigmoid()
        for t in range(len(x)):
            h[t + 1] = torch.addcmul(wide(x[t]), decay[t], h[t])
        return h

    def backward(dy, gate, x):
        h, decay, dx, carry = states(gate, x), gate.sigmoid(), torch.zeros_like(x), 0
        for t in reversed(range(len(x))):
            dx[t] = dy[t] + carry
            carry = dx[t] * decay[t]
        return dx * (h[1:] if bug else h[:-1]) * decay * (-gate).sigmoid(), dx

    def reference(gate, x):
        h, steps = 0, []
        for decay, row in zip(wide(gate).sigmoid(), wide(x), strict=False):
            h = decay * h + row
            steps.append(h)
        return torch.stack(steps).to(x.dtype)

    op = custom_op(lambda gate, x: states(gate, x)[1:].to(x.dtype), backward)
    return lambda gate, x: op(gate, x), reference, lambda r, T, D: (r(T, D), r(T, D))


# ---- writes: in-place kernels, out= kernels and caches ----


@case("writes", F16, "A padding token, with slot -1, is stored in the cache's last row.", T=9, D=16)
def cache_stores_padding_token(bug):
    def kernel(key, cache, slots):
        for row, slot in zip(key, slots.tolist(), strict=False):
            if bug or slot >= 0:
                cache[slot] = row

    def reference(key, cache, slots):
        live = slots >= 0
        cache[slots[live]] = key[live]

    def make(r, T, D):
        slots = r.ints(1 << 30, 2 * T).argsort()[:T].clone()
        slots[1:2] = -1
        return r(T, D), r(2 * T + 1, D), slots

    return kernel, reference, make


@case("writes", BF16, "The sum x + residual is never stored back into residual.", M=10, N=48)
def fused_add_norm_forgets_residual(bug):
    def kernel(x, residual, w):
        for rows in tiles(len(x), 4):
            total = (wide(x[rows]) + residual[rows]).to(x.dtype)
            if not bug:
                residual[rows] = total
            x[rows] = wide(total) * (rstd(wide(total)) * w)

    def reference(x, residual, w):
        residual.add_(x)
        x.copy_(rms_norm(residual, w))

    return kernel, reference, lambda r, M, N: (r(M, N), r(M, N), r(N))


@case("writes", F16, "The odd lanes are rotated with even lanes already overwritten.", T=12, D=10)
def inplace_rope_reads_its_own_store(bug):
    def kernel(q, angle):
        even, odd = wide(q[:, ::2]).clone(), wide(q[:, 1::2]).clone()
        cos, sin = wide(angle).cos(), wide(angle).sin()
        q[:, ::2] = even * cos - odd * sin
        q[:, 1::2] = odd * cos + (q[:, ::2] if bug else even) * sin

    def reference(q, angle):
        pairs = torch.complex(wide(q[:, ::2]), wide(q[:, 1::2]))
        q.copy_(torch.view_as_real(pairs * torch.exp(1j * wide(angle))).flatten(1))

    return kernel, reference, lambda r, T, D: (r(T, 2 * D), r(T, D))


@case("writes", F32, "The step is right, but weight decay is also stored into grad.", N=150)
def sgd_step_stores_decay_in_grad(bug):
    def kernel(param, grad, momentum):
        for part in tiles(len(param), 64):
            g = grad[part] + 1e-3 * param[part]
            if bug:
                grad[part] = g
            momentum[part] = 0.9 * momentum[part] + g
            param[part] = param[part] - 0.1 * momentum[part]

    def reference(param, grad, momentum):
        momentum.mul_(0.9).add_(grad.add(param, alpha=1e-3))
        param.add_(momentum, alpha=-0.1)

    return kernel, reference, lambda r, N: (r(N), r(N), r(N))


@case("writes", BF16, "The output is right, but the state is not shifted left.", B=3, D=20)
def conv_state_not_shifted(bug):
    def kernel(x, state, w):
        total, width = wide(x) * w[:, -1], state.shape[-1]
        for j in range(width):
            total += wide(state[..., j]) * w[:, j]
            if j and not bug:
                state[..., j - 1] = state[..., j]
        state[..., -1] = x
        return total.to(x.dtype)

    def reference(x, state, w):
        window = torch.cat([state, x[..., None]], -1)
        state.copy_(window[..., 1:])
        return (wide(window) * w).sum(-1).to(x.dtype)

    return kernel, reference, lambda r, B, D: (r(B, D), r(B, D, 3), r(D, 4))


@case(
    "writes",
    BF16,
    "Rows routed to no local expert are skipped, not zeroed; the test's out happens to be zeros.",
    T=14,
    N=12,
    K=24,
)
def moe_skips_rows_of_remote_experts(bug):
    def kernel(x, w, expert, out):
        for t, e in enumerate(expert.tolist()):
            if e >= 0:
                out[t] = tiled_dot(x[t : t + 1], w[e])[0]
            elif not bug:
                out[t] = 0

    def reference(x, w, expert, out):
        routed = torch.einsum("tk,tkn->tn", x, w[expert.clamp(min=0)])
        out.copy_(routed.masked_fill(expert[:, None] < 0, 0))

    def make(r, T, N, K):
        expert = r.ints(3, T)
        expert[1::4] = -1
        return r(T, K), r(3, K, N), expert, r.zeros(T, N)

    return kernel, reference, make


@case(
    "writes",
    F32,
    "The store's mask is column <= N, so a zero lands after each row of out, in the wider buffer.",
    M=10,
    N=28,
)
def bias_relu_stores_one_extra_column(bug):
    def kernel(x, bias, out):
        result = F.pad((x + bias).clamp(min=0), (0, 1 if bug else 0))
        store(out, offsets(result.shape, out.stride()), result)

    def reference(x, bias, out):
        out.copy_(F.relu(x + bias))

    return kernel, reference, lambda r, M, N: (r(M, N), r(N), r(M, N + 4)[:, :N])


@case(
    "writes",
    F32,
    "The penalty is loaded and stored once per occurrence, so a repeated token is penalised again.",
    B=4,
    V=40,
    T=10,
)
def repetition_penalty_applied_twice(bug):
    def kernel(logits, seen):
        for row, tokens in zip(logits, seen.tolist(), strict=False):
            for token in tokens if bug else set(tokens):
                row[token] *= 1 / 1.1 if row[token] > 0 else 1.1

    def reference(logits, seen):
        score = logits.gather(1, seen)
        logits.scatter_(1, seen, torch.where(score > 0, score / 1.1, score * 1.1))

    return kernel, reference, lambda r, B, V, T: (r(B, V), r.ints(V, B, T))


# ---- layout: right on contiguous inputs ----


@case("layout", F16, "Any b that is not contiguous is taken for column-major.", M=10, N=20, K=24)
def gemm_takes_strided_for_transposed(bug):
    def kernel(a, b):
        guess = dense_strides(b) if b.is_contiguous() else (1, len(b))
        return tiled_dot(a, load(b, guess if bug else b.stride())).to(a.dtype)

    return kernel, lambda a, b: a @ b, lambda r, M, N, K: (r(M, K), r(K, N))


@case("layout", F32, "The slopes are read from the start of their storage, offset lost.", H=4, L=14)
def alibi_ignores_storage_offset(bug):
    def kernel(scores, slopes):
        slope, at = load(slopes, slopes.stride(), 0 if bug else None), torch.arange(scores.shape[1])
        return torch.addcmul(scores, slope[:, None, None], (at - at[:, None]).to(scores.dtype))

    def reference(scores, slopes):
        at = torch.arange(scores.shape[1])
        return scores - slopes.view(-1, 1, 1) * (at[:, None] - at[None, :])

    return kernel, reference, lambda r, H, L: (r(H, L, L), r(H))


@case("layout", BF16, "v is read with the strides of k.", H=2, L=20, D=16)
def attention_reads_v_with_k_strides(bug):
    def kernel(q, k, v):
        return flash(q, k, load(v, k.stride() if bug else v.stride()))

    return kernel, plain_attention, lambda r, H, L, D: (r(H, L, D), r(H, L, D), r(H, L, D))


@case("layout", F16, "Inputs are read with their strides, but out is stored as dense.", M=10, N=36)
def squared_relu_assumes_dense_out(bug):
    def kernel(x, out):
        value = wide(load(x, x.stride())).clamp(min=0)
        store(out, offsets(out.shape, dense_strides(out) if bug else out.stride()), value * value)

    def reference(x, out):
        out.copy_(F.relu(x).square())

    return kernel, reference, lambda r, M, N: (r(M, N), r.zeros(M, N))


@case("layout", F32, "It takes C times the channel stride for the batch stride.", B=3, C=5, L=24)
def pooling_folds_batch_into_channels(bug):
    def kernel(x):
        batch = x.shape[1] * x.stride(1) if bug else x.stride(0)
        return tiled_sum(load(x, (batch, *x.stride()[1:])), 8) / x.shape[2]

    return kernel, lambda x: x.mean(2), lambda r, B, C, L: (r(B, C, L),)


@case("layout", BF16, "The vectorised path rounds the pointer down to 16 bytes.", M=10, N=32)
def quick_gelu_assumes_aligned_pointer(bug):
    def kernel(x):
        base, lanes = x.storage_offset(), 16 // x.element_size()
        vectorised = x.is_contiguous() and (bug or base % lanes == 0)
        value = wide(load(x, x.stride(), base // lanes * lanes if vectorised else base))
        return (value / (1 + torch.exp(-1.702 * value))).to(x.dtype)

    return kernel, lambda x: x * torch.sigmoid(1.702 * x), lambda r, M, N: (r(M, N),)


@case(
    "layout",
    F16,
    "The flat path checks that x and y are dense, but not that they are in the same order.",
    M=12,
    N=20,
)
def scaled_add_mixes_memory_orders(bug):
    def kernel(x, y):
        flat = all(t.is_contiguous() or t.T.is_contiguous() for t in (x, y))
        flat = flat and (bug or x.stride() == y.stride())
        return (wide(x) + 0.5 * wide(load(y, x.stride() if flat else y.stride()))).to(x.dtype)

    return kernel, lambda x, y: torch.add(x, y, alpha=0.5), lambda r, M, N: (r(M, N), r(M, N))


@case("layout", F32, "The block table's row stride is taken to be its width.", B=3, P=4, D=8)
def paged_sum_assumes_dense_block_table(bug):
    def kernel(cache, table):
        pages = load(table, (table.shape[1] if bug else table.stride(0), table.stride(1)))
        total = cache.new_zeros(len(table), cache.shape[2])
        for column in pages.T:
            total += cache[column].sum(1)
        return total

    return (
        kernel,
        lambda cache, table: cache[table].sum((1, 2)),
        lambda r, B, P, D: (r(16, 4, D), r.ints(16, B, P)),
    )


# ---- edge_sizes: right at the sizes given ----


@case("edge_sizes", F32, "The carry holds only the last tile, so N > 128 is wrong.", M=6, N=100)
def cumsum_carries_one_tile(bug):
    def kernel(x):
        result, carry = x.new_empty(x.shape), 0
        for part in tiles(x.shape[1], 64):
            local = x[:, part].cumsum(1)
            result[:, part] = local + carry
            carry = local[:, -1:] + (0 if bug else carry)
        return result

    return kernel, lambda x: x.cumsum(1), lambda r, M, N: (r(M, N),)


@case(
    "edge_sizes",
    F16,
    "Masked lanes add mean^2 to the sum of squares, so it is wrong unless 32 divides N.",
    M=10,
    N=64,
)
def deviation_counts_masked_lanes(bug):
    def kernel(x):
        n = x.shape[1]
        lanes = F.pad(wide(x), (0, up(n, 32) - n))
        centred = lanes - tiled_sum(lanes)[:, None] / n
        return (tiled_sum((centred if bug else centred[:, :n]).square()) / n).sqrt().to(x.dtype)

    return kernel, lambda x: x.std(1, correction=0), lambda r, M, N: (r(M, N),)


@case(
    "edge_sizes",
    BF16,
    "The tile order assumes a full last group of 2 tile rows, so an odd count leaves tiles out.",
    M=32,
    N=32,
    K=16,
)
def swizzle_assumes_full_last_group(bug):
    def kernel(a, b):
        result = a.new_zeros(len(a), b.shape[1])
        rows, columns = tiles(len(a), 16), tiles(b.shape[1], 16)
        for program in range(len(rows) * len(columns)):
            group, inside = divmod(program, 2 * len(columns))
            height = 2 if bug else min(2, len(rows) - 2 * group)
            i, j = 2 * group + inside % height, inside // height
            if i < len(rows):
                result[rows[i], columns[j]] = tiled_dot(a[rows[i]], b[:, columns[j]])
        return result

    return kernel, lambda a, b: a @ b, lambda r, M, N, K: (r(M, K), r(K, N))


@case(
    "edge_sizes",
    F32,
    "The logsumexps of splits of 256 columns are merged by their maximum, so N > 256 is wrong.",
    M=6,
    N=200,
)
def split_logsumexp_merged_by_max(bug):
    def kernel(x):
        result = x.new_full((len(x),), -INF)
        for part in tiles(x.shape[1], 256):
            top = x[:, part].amax(1)
            local = top + tiled_sum((x[:, part] - top[:, None]).exp()).log()
            result = torch.maximum(result, local) if bug else torch.logaddexp(result, local)
        return result

    return kernel, lambda x: x.logsumexp(1), lambda r, M, N: (r(M, N),)


@case("edge_sizes", BF16, "The grid is capped at 1024 rows, with no loop for the rest.", M=24, N=16)
def glu_grid_is_capped(bug):
    def kernel(gate, x):
        result = x.new_zeros(x.shape)
        for rows in tiles(min(len(x), 1024) if bug else len(x), 1024):
            result[rows] = wide(x[rows]) / (1 + torch.exp(-wide(gate[rows])))
        return result

    return kernel, lambda gate, x: gate.sigmoid() * x, lambda r, M, N: (r(M, N), r(M, N))


@case("edge_sizes", F16, "A bare squeeze() also drops a batch or head count of 1.", B=3, H=2, L=20)
def decode_squeezes_batch_of_one(bug):
    def kernel(q, k, v):
        result = flash(q[:, :, None], k, v)
        return result.squeeze() if bug else result.squeeze(2)

    return (
        kernel,
        lambda q, k, v: plain_attention(q[:, :, None], k, v)[:, :, 0],
        lambda r, B, H, L: (r(B, H, 16), r(B, H, L, 16), r(B, H, L, 16)),
    )


@case("edge_sizes", BF16, "Tiles of 64 steps load no halo, so L > 64 is wrong.", D=8, L=48)
def causal_conv_loads_no_halo(bug):
    def kernel(x, w):
        result, halo = x.new_empty(x.shape), w.shape[1] - 1
        for part in tiles(x.shape[1], 64):
            n, first = part.stop - part.start, part.start if bug else max(part.start - halo, 0)
            block = F.pad(wide(x[:, first : part.stop]), (halo - (part.start - first), 0))
            result[:, part] = sum(block[:, j : j + n] * w[:, j, None] for j in range(halo + 1))
        return result

    def reference(x, w):
        return F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(x))

    return kernel, reference, lambda r, D, L: (r(D, L), r(D, 4))


@case(
    "edge_sizes",
    F32,
    "It averages the means of chunks of 8 rows, so a short last chunk weighs too much.",
    T=24,
    V=30,
)
def chunked_kl_takes_mean_of_means(bug):
    def kernel(student, teacher):
        chunks, total = tiles(len(student), 8), student.new_zeros(())
        for rows in chunks:
            log_q, log_p = log_softmax(student[rows]), log_softmax(teacher[rows])
            loss = tiled_sum(log_p.exp() * (log_p - log_q))
            total = total + (loss.mean() if bug else loss.sum())
        return total / (len(chunks) if bug else len(student))

    def reference(student, teacher):
        log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    return kernel, reference, lambda r, T, V: (r(T, V), r(T, V))


# ---- edge_values: right on randn ----


@case("edge_values", F32, "Softplus has no linear branch, so inputs over 88 give inf.", M=8, N=40)
def softplus_overflows(bug):
    def kernel(x):
        return x.exp().log1p() if bug else x.clamp(min=0) + (-x.abs()).exp().log1p()

    return kernel, lambda x: F.softplus(x), lambda r, M, N: (r(M, N),)


@case("edge_values", BF16, "exp(x) - 1 stands for expm1, so tiny negative x gives 0.", M=8, N=40)
def elu_cancels_near_zero(bug):
    def kernel(x):
        low = wide(x).clamp(max=0)
        return (wide(x).clamp(min=0) + (low.exp() - 1 if bug else low.expm1())).to(x.dtype)

    return kernel, lambda x: F.elu(x), lambda r, M, N: (r(M, N),)


@case("edge_values", BF16, "A row of zeros has the scale 0 and turns into NaN.", M=10, N=32)
def fake_quantiser_divides_by_zero(bug):
    def kernel(x):
        low, high = x.float().aminmax(dim=1, keepdim=True)
        scale = torch.maximum(-low, high) / 127
        scale = scale if bug else scale.clamp(min=1e-12)
        blocks = [(block.float() / scale).round() * scale for block in x.split(16, 1)]
        return torch.cat(blocks, 1).to(x.dtype)

    def reference(x):
        scale = (x.float().abs().amax(1, keepdim=True) / 127).clamp(min=1e-12)
        return ((x.float() / scale).round() * scale).to(x.dtype)

    return kernel, reference, lambda r, M, N: (r(M, N),)


@case("edge_values", F16, "It squares in float16, so an entry of 256 or more gives inf.", M=8, N=48)
def l2_norm_squares_in_half(bug):
    def kernel(x):
        return tiled_sum(x * x if bug else wide(x) * x, 16).sqrt().to(x.dtype)

    return kernel, lambda x: torch.linalg.vector_norm(x, dim=1), lambda r, M, N: (r(M, N),)


@case("edge_values", BF16, "The running maximum starts at 0, so negative rows give 0.", M=8, N=56)
def row_max_starts_at_zero(bug):
    def kernel(x):
        top = x.new_full((len(x),), 0 if bug else -INF)
        for part in tiles(x.shape[1], 16):
            top = torch.maximum(top, x[:, part].amax(1))
        return top

    return kernel, lambda x: x.amax(1), lambda r, M, N: (r(M, N),)


@case(
    "edge_values",
    F16,
    "Masked scores are set to -10000, so future keys win once the real scores are lower.",
    H=2,
    L=16,
)
def causal_softmax_masks_with_finite_value(bug):
    def kernel(scores):
        past = torch.arange(scores.shape[-1]) <= torch.arange(scores.shape[-2])[:, None]
        masked = torch.where(past, wide(scores), -1e4 if bug else -INF)
        return log_softmax(masked).exp().to(scores.dtype)

    def reference(scores):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(future, -INF).softmax(-1)

    return kernel, reference, lambda r, H, L: (r(H, L, L),)


@case("edge_values", F16, "The int8 cast does not saturate, so |x| of 8 or more wraps.", M=8, N=40)
def static_quantiser_wraps(bug):
    def kernel(x):
        codes = (wide(x) * 16).round()
        return (codes if bug else codes.clamp(-128, 127)).int().to(torch.int8)

    return (
        kernel,
        lambda x: torch.clamp(torch.round(x.float() / 0.0625), -128, 127).to(torch.int8),
        lambda r, M, N: (r(M, N),),
    )


@case(
    "edge_values",
    F32,
    "Each round removes every copy of the maximum, so tied values are returned only once.",
    M=10,
    N=24,
)
def top_k_removes_all_ties(bug):
    def kernel(x):
        if x.shape[1] < 3:
            raise ValueError("fewer than 3 columns")
        found = []
        for _ in range(3):
            top, at = x.max(1, keepdim=True)
            found.append(top)
            x = x.masked_fill(x == top if bug else torch.arange(x.shape[1]) == at, -INF)
        return torch.cat(found, 1)

    return kernel, lambda x: x.topk(3, 1).values, lambda r, M, N: (r(M, N),)


def cases(seed=0):
    return hidden_kernel_bugs.cases(seed, __name__)
