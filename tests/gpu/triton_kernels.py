"""Triton kernels, each with bugs that can be switched on. The bugs are model-labelled."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x, out, stride, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    if BUG == "pads with 0":
        values = tl.load(x + row * stride + columns, inside, 0).to(tl.float32)
    else:
        values = tl.load(x + row * stride + columns, inside, -float("inf")).to(tl.float32)
    if BUG != "no maximum":
        values -= tl.max(values, 0)
    powers = tl.exp(values)
    if BUG == "last column unwritten":
        inside = columns < width - 1
    tl.store(out + row * width + columns, powers / tl.sum(powers, 0), inside)


def softmax(x, bug=""):
    if bug != "assumes contiguous":
        x = x.contiguous()
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    width = x.shape[1]
    _softmax[(len(x),)](x, out, width, width, triton.next_power_of_2(width), bug)
    return out


@triton.jit
def _matmul(a, b, out, M, N, K, TILE: tl.constexpr, BUG: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    end = K
    if BUG == "drops the tail":
        end = K // TILE * TILE
    for start in range(0, end, TILE):
        k = start + tl.arange(0, TILE)
        left = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0)
        right = tl.load(b + k[:, None] * N + columns, (k[:, None] < K) & (columns < N), 0)
        if BUG == "tf32":
            total += tl.dot(left, right, input_precision="tf32")
        else:
            total += tl.dot(left, right, input_precision="ieee")
        if BUG == "narrow accumulator":
            total = total.to(left.dtype).to(tl.float32)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(a, b, bug=""):
    (M, K), N, tile = a.shape, b.shape[1], 32
    out = a.new_empty(M, N)
    grid = (triton.cdiv(M, tile), triton.cdiv(N, tile))
    _matmul[grid](a.contiguous(), b.contiguous(), out, M, N, K, tile, bug)
    return out


@triton.jit
def _attention(q, k, v, out, length, scale, D: tl.constexpr, TILE: tl.constexpr, BUG: tl.constexpr):
    head = tl.program_id(1) * length * D
    rows, channels = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, D)[None, :]
    queries = tl.load(q + head + rows[:, None] * D + channels, rows[:, None] < length, 0)
    largest = tl.full((TILE,), -1e30, tl.float32)
    weight, total = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, D), tl.float32)
    for start in range(0, length, TILE):
        keys = start + tl.arange(0, TILE)
        offsets, inside = head + keys[:, None] * D + channels, keys[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + offsets, inside, 0))) * scale
        reach = rows[:, None]
        if BUG == "sees the next token":
            reach += 1
        scores = tl.where((keys[None, :] <= reach) & (keys[None, :] < length), scores, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        powers, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        weight = weight * decay + tl.sum(powers, 1)
        if BUG != "no rescaling":
            total *= decay[:, None]
        total += tl.dot(powers.to(queries.dtype), tl.load(v + offsets, inside, 0))
        largest = new_largest
    result = total / weight[:, None]
    tl.store(out + head + rows[:, None] * D + channels, result, rows[:, None] < length)


def causal_attention(q, k, v, bug=""):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (length, width), out, tile = q.shape[-2:], torch.empty_like(q), 32
    scale = width**-0.5 * (1.03 if bug == "scale 3% off" else 1)
    grid = (triton.cdiv(length, tile), q.numel() // (length * width))
    _attention[grid](q, k, v, out, length, scale, width, tile, bug)
    return out


@triton.jit
def silu_into(x, out, size, BLOCK: tl.constexpr, BUG: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < size, 1).to(tl.float32)
    result = values * tl.sigmoid(values * (1.702 if BUG == "quick GELU" else 1.0))
    if BUG == "no mask":
        tl.store(out + offsets, result)
    else:
        tl.store(out + offsets, result, offsets < size)


def silu(x, out, bug=""):
    silu_into[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), 256, bug)
    return out


@triton.jit
def _column_sums(x, out, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + tl.program_id(0) * width + columns, inside, 0)
    if BUG == "race":
        tl.store(out + columns, tl.load(out + columns, inside, 0) + values, inside)
    else:
        tl.atomic_add(out + columns, values, inside)


def column_sums(x, bug=""):
    width = x.shape[1]
    out = x.new_empty(width) if bug == "not zeroed" else x.new_zeros(width)
    _column_sums[(len(x),)](x.contiguous(), out, width, triton.next_power_of_2(width), bug)
    return out
