"""Bugs and look-alikes that the detectors were not tuned on.

The labels are model-labelled, and were written before the cases were first run. Keep it so: to
mend a miss, plant a case like it in `planted.py`, and leave this file as it is.

Each case takes a random generator and a row count, and returns actual and expected. `must` is the
kind that was planted, or "" for a look-alike with no cause. `may` has the other kinds that are true.
"""

import collections
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

import tensorprint as tp

BF16 = ml_dtypes.bfloat16
ROW_COUNTS = (24, 120, 2400)  # The last is large enough to be diagnosed from a sample.
WIDTH = 96
RULES = {np.float32: tp.Tolerance(1e-4, 1e-5), BF16: tp.Tolerance(1.6e-2, 1e-2)}
PLACES = "region periodic"


class Bug(NamedTuple):
    make: Callable
    must: str
    may: str
    dtypes: tuple


BUGS: list[Bug] = []


def bug(must: str = "", may: str = "", dtypes: tuple = tuple(RULES)) -> Callable:
    def register(make: Callable) -> Callable:
        BUGS.append(Bug(make, must, may, dtypes))
        return make

    return register


def activations(rng, rows, width=WIDTH):
    """Return heavy-tailed values whose channels differ in scale, as a transformer's do."""
    return rng.standard_t(5, (rows, width)) * rng.lognormal(0, 0.5, width)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@bug("permuted", "reordered")
def heads_merged_without_transpose(rng, rows):
    heads = activations(rng, rows).reshape(6, rows, 16)
    return heads.reshape(rows, WIDTH), heads.swapaxes(0, 1).reshape(rows, WIDTH)


@bug("permuted", "reordered")
def pixel_shuffle_in_the_other_order(rng, rows):
    x = activations(rng, rows).reshape(rows // 4, 2, 2, 8, 12)
    shape = (rows // 4, 16, 24)
    return x.transpose(0, 1, 3, 2, 4).reshape(shape), x.transpose(0, 3, 1, 4, 2).reshape(shape)


@bug("shifted", PLACES)
def kv_cache_written_one_slot_late(rng, rows):
    keys = activations(rng, rows).reshape(rows, 6, 16)
    return np.concatenate([np.zeros_like(keys[:1]), keys[:-1]]), keys


@bug("shifted", "reordered")
def ring_buffer_not_unrolled(rng, rows):
    x = np.maximum(activations(rng, rows), 0)
    return np.roll(x, rows // 3, axis=0), x


@bug("shifted", "reordered")
def gate_and_up_halves_swapped(rng, rows):
    x = activations(rng, rows)
    return np.hstack([x[:, 48:], x[:, :48]]), x


@bug("reversed")
def backward_scan_not_flipped_back(rng, rows):
    states = np.tanh(activations(rng, rows).cumsum(0) / np.sqrt(rows)).reshape(rows, 2, 48)
    return states[::-1], states


@bug("reordered", PLACES)
def qkv_split_as_qvk(rng, rows):
    x = activations(rng, rows)
    return np.hstack([x[:, :32], x[:, 64:], x[:, 32:64]]), x


@bug("reordered", PLACES)
def tokens_left_sorted_by_expert(rng, rows):
    x = activations(rng, rows)
    return x[np.argsort(rng.integers(0, 4, rows), kind="stable")], x


@bug("reordered", f"permuted {PLACES}")
def awq_packing_order_ignored(rng, rows):
    x = activations(rng, rows)
    return x.reshape(rows, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.shape), x


@bug("repeated", PLACES)
def batch_stride_of_zero(rng, rows):
    x = activations(rng, rows).reshape(4, rows // 4, WIDTH)
    return np.broadcast_to(x[:1], x.shape), x


@bug("repeated", PLACES)
def gather_index_clamped(rng, rows):
    x = activations(rng, rows)
    return x[np.minimum(np.arange(rows), 3 * rows // 4)], x


@bug("scaled")
def dropout_scale_kept_in_eval(rng, rows):
    x = activations(rng, rows)
    return x / 0.9, x


@bug("scaled")
def rms_norm_sums_for_mean(rng, rows):
    x = activations(rng, rows)
    return x / np.sqrt((x * x).sum(-1, keepdims=True)), rms_norm(x)


@bug("scaled", PLACES)
def gemma_weight_without_plus_one(rng, rows):
    x, weight = rms_norm(activations(rng, rows)), rng.normal(0.3, 0.2, WIDTH)
    return x * weight, x * (1 + weight)


@bug("scaled", PLACES)
def last_rows_accumulated_twice(rng, rows):
    x = activations(rng, rows)
    return np.vstack([x[:-8], 2 * x[-8:]]), x


@bug("offset", PLACES)
def position_embedding_left_out(rng, rows):
    x, table = activations(rng, rows).reshape(12, -1, WIDTH), rng.normal(size=(rows // 12, WIDTH))
    return x, x + table


@bug("offset", PLACES)
def mean_not_subtracted(rng, rows):
    x = activations(rng, rows) + rng.normal(0, 2, (rows, 1))
    return x, x - x.mean(-1, keepdims=True)


@bug("unwritten", PLACES)
def one_block_never_launched(rng, rows):
    x = activations(rng, rows)
    out = x.copy()
    out[8:16, 32:64] = 0
    return out, x


@bug("unwritten", PLACES)
def causal_mask_excludes_the_diagonal(rng, rows):
    scores = activations(rng, rows)
    row, column = np.indices(scores.shape)
    return np.where(column >= row, -1e4, scores), np.where(column > row, -1e4, scores)


@bug("saturated", "unwritten")
def relu6_for_relu(rng, rows):
    x = np.maximum(4 * activations(rng, rows), 0)
    return np.minimum(x, 6), x


@bug("rounded", "noise", (np.float32,))
def logits_stored_as_float16(rng, rows):
    x = np.float32(8 * activations(rng, rows))
    return x.astype(np.float16), x


@bug("rounded", "noise")
def cache_stored_as_fp8(rng, rows):
    x = activations(rng, rows).astype(BF16)
    return x.astype(ml_dtypes.float8_e4m3fn), x


@bug("wrapped", f"offset {PLACES}", (np.float32,))
def token_ids_through_int16(rng, rows):
    ids = rng.integers(0, 128_000, (rows, WIDTH))
    return ids.astype(np.int16), ids


@bug("nonfinite", f"unwritten {PLACES}")
def norm_of_padding_without_epsilon(rng, rows):
    x = activations(rng, rows) * (rng.random((rows, 1)) < 0.8)
    x[1] = 0
    return rms_norm(x, eps=0), rms_norm(x)


@bug("region", "periodic")
def one_expert_has_stale_weights(rng, rows):
    x, weights = activations(rng, rows), rng.normal(0, 0.1, (2, WIDTH, WIDTH))
    out = x @ weights[0]
    out[rows // 4 : rows // 2] = x[rows // 4 : rows // 2] @ weights[1]
    return out, x @ weights[0]


@bug("periodic", "region")
def first_row_of_each_chunk_lacks_its_carry(rng, rows):
    x = activations(rng, rows + 1)
    carry = np.where(np.arange(rows)[:, None] % 4 == 0, 0, x[:-1])
    return x[1:] + carry / 2, x[1:] + x[:-1] / 2


@bug("noise", "", (np.float32,))
def matmul_with_bf16_weights(rng, rows):
    x, weight = activations(rng, rows), rng.normal(0, 0.1, (WIDTH, WIDTH))
    return x @ weight.astype(BF16).astype(float), x @ weight


@bug()
def softmax_at_another_temperature(rng, rows):
    x = activations(rng, rows)
    return 20 * softmax(x / 0.7), 20 * softmax(x)


@bug()
def residual_left_out(rng, rows):
    x, weight = activations(rng, rows), rng.normal(0, 0.1, (WIDTH, WIDTH))
    return x @ weight, x + x @ weight


@bug(may=PLACES)
def rope_with_another_base(rng, rows):
    x = activations(rng, rows)

    def rotate(base):
        angle = np.arange(rows)[:, None] * base ** (-np.arange(48) / 48)
        turned = (x[:, :48] + 1j * x[:, 48:]) * np.exp(1j * angle)
        return np.hstack([turned.real, turned.imag])

    return rotate(5e5), rotate(1e4)


@bug()
def silu_for_gelu(rng, rows):
    x = activations(rng, rows)
    return x / (1 + np.exp(-x)), x / (1 + np.exp(-1.702 * x))


@bug()
def soft_cap_resembles_a_clamp(rng, rows):
    x = 3 * activations(rng, rows)
    return 5 * np.tanh(x / 5), x


@bug()
def input_shifted_before_a_product(rng, rows):
    x, weight = activations(rng, rows), rng.normal(0, 0.1, (WIDTH, WIDTH))
    return np.roll(x, 1, axis=1) @ weight, x @ weight


@bug()
def another_dropout_mask(rng, rows):
    x, masks = activations(rng, rows), rng.random((2, rows, WIDTH)) < 0.5
    return x * masks[0], x * masks[1]


@bug()
def neighbouring_rows_averaged(rng, rows):
    x = activations(rng, rows)
    return (x + np.roll(x, 1, axis=0)) / 2, x


@bug()
def another_random_mask(rng, rows):
    return rng.random((2, rows, WIDTH)) < 0.1


def list_outcomes() -> Iterator[tuple[str, str]]:
    """Yield each case's name and findings, and whether those are "right", "silent" or "wrong"."""
    for make, must, may, dtypes in BUGS:
        for rows in ROW_COUNTS:
            for dtype in dtypes:
                name = f"{make.__name__}, {rows} rows, {np.dtype(dtype).name}"
                with np.errstate(all="ignore"):
                    pair = make(np.random.default_rng(zlib.crc32(name.encode())), rows)
                actual, expected = (side.astype(np.float32).astype(dtype) for side in pair)
                comparison = tp.compare(actual, expected, RULES[dtype])
                if comparison.ok:
                    raise RuntimeError(f"{name} was meant to fail")
                kinds = {finding.kind for finding in comparison.findings}
                true_causes = {must, *may.split()} - set(PLACES.split())
                if not kinds <= {must, *may.split()}:
                    outcome = "wrong"
                elif not must or must in kinds or (kinds & true_causes and must not in PLACES):
                    outcome = "right"
                else:
                    outcome = "silent"
                group = "bugs" if must else "look-alikes"
                yield f"{name}: {sorted(kinds)}", f"{group} {outcome}"


def main() -> None:
    outcomes = list(list_outcomes())
    for outcome, count in sorted(collections.Counter(outcome for _, outcome in outcomes).items()):
        print(f"unseen {outcome}: {count}")
    for name, outcome in outcomes:
        if not outcome.endswith("right"):
            print(f"  {outcome}: {name}")
