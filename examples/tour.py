"""A tour of tensorprint on the tensors of one attention head: `make demo`."""

import sys

import ml_dtypes
import numpy as np

import tensorprint as tp


def stop(title: str) -> None:
    print(f"\n--- {title}\n")


rng = np.random.default_rng(0)
queries, keys, values = rng.standard_normal((3, 2, 100, 64), np.float32)
scores = np.where(np.tri(100, dtype=bool), queries @ keys.swapaxes(1, 2) / 8, -np.inf)
weights = np.exp(scores - scores.max(-1, keepdims=True))
weights /= weights.sum(-1, keepdims=True)
output = weights @ values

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

stop("Many tensors at a glance")
tp.print_summary({"queries": queries, "scores": scores, "weights": weights, "output": output})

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
