"""A tour of tensorprint on the tensors of one attention head: `make demo`."""

import sys

import ml_dtypes
import numpy as np

import tensorprint as tp
from tensorprint.harness import check_kernel, compare_traces, record, tap


def stop(title: str) -> None:
    print(f"\n--- {title}\n")


def attention(q, k, v, scale=1 / 8):
    scores = tap("scores", np.where(np.tri(100, dtype=bool), q @ k.swapaxes(1, 2) * scale, -np.inf))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return tap("output", tap("weights", weights / weights.sum(-1, keepdims=True)) @ v)


queries, keys, values = np.random.default_rng(0).standard_normal((3, 2, 100, 64), np.float32)
with record() as trace:
    attention(queries, keys, values)
scores, weights, output = trace.values()

stop("One call for whatever is in front of you")
tp.show(weights, dims="head q k")
tp.show(trace)

stop("Any rank, cut to its corners")
tp.print_tensor("scores", scores, row_limit=4, col_limit=8)

stop("bfloat16 and fp8, with the digits of the stored value, or its bits")
for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
    for style in ("shortest", "hex"):
        tp.print_tensor(dtype.__name__, output[0, 0, :8].astype(dtype), float_format=style)

stop("A window with true indices; on a terminal, shaded by value")
tp.print_tensor("weights", weights, around=(1, 4, 4), row_limit=6, heatmap=True)

stop("Raw memory with padded rows, as the tensor that it is")
padded = tp.TensorDescriptor("I32", [3, 4], strides=[6, 1])
tp.print_descriptor("tile", padded)
tp.print_tensor("tile", padded.view(np.arange(18, dtype=np.int32).tobytes()))

stop("A kernel that skips the last, partial tile of rows")
expected = output.astype(ml_dtypes.bfloat16)
actual = np.zeros_like(expected)
actual[:, : 100 // 32 * 32] = expected[:, : 100 // 32 * 32]
print(tp.compare(actual, expected).format(color=sys.stdout.isatty()))

stop("More bugs, named from the two tensors alone")
products = queries @ keys.swapaxes(1, 2)
for wrong, right in (
    (products, products / 8),
    (keys @ queries.swapaxes(1, 2), products),
    (expected.astype(np.float32), output.astype(np.float32)),
):
    print(f"- {tp.compare(wrong, right).findings[0].message}")

stop("Rounding or a bug, with no tolerance to choose")


def tiled_matmul(a, b):
    whole = a.shape[1] // 32 * 32
    return (np.float32(a[:, :whole]) @ np.float32(b[:whole])).astype(a.dtype)


def make_inputs(K):
    rng = np.random.default_rng(0)
    return [np.float16(rng.normal(size=shape)) for shape in ((64, K), (K, 64))]


for length in (96, 100):
    checked = check_kernel(tiled_matmul, lambda a, b: a @ b, make_inputs, sizes={"K": length})
    print(str(checked).partition("\n\n")[0])

stop("The first step of a port that goes wrong, with no map of names")


def run(wrong_layer=None):
    x = tap("input", queries)
    for layer in range(6):
        scale = 1 / 64 if layer == wrong_layer else 1 / 8
        x = tap("layer", x + attention(x, np.roll(keys, layer, 1), values, scale))


with record() as reference:
    run()
with record() as port:
    run(wrong_layer=3)
print(*str(compare_traces(port, reference)).split("\n\n")[:2], sep="\n\n")
