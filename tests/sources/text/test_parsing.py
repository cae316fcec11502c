"""Each form that `parse` reads, and what it refuses."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp
from tensorprint.sources.text import tokens

nan, inf = np.nan, np.inf
BF16 = ml_dtypes.bfloat16
SQUARE, FLOATS = np.int64([[1, 2], [3, 4]]), np.array([[1.5, 2], [3, -4.25]])

READ = [
    ("array([[ 1.5e+00, nan],\n       [ inf, -0.]], dtype=float32)", np.float32([[1.5, nan], [inf, -0.0]])),
    ("[[1 2]\n [3 4]]", SQUARE),
    ("[[1, 2], [3, 4],]", SQUARE),
    ("int m[2][2] = {{1, 2}, {3, 4}};", SQUARE),
    ("[[0.25, NaN], [-Infinity, 1e-07]]", np.array([[0.25, nan], [-inf, 1e-7]])),
    ("[ True False]", np.array([True, False])),
    ("[[], []]", np.zeros((2, 0))),
    ("[1. +2.j 3.5-4.j nan+0.j]", np.array([1 + 2j, 3.5 - 4j, nan])),
    ("[(1+2j), -1j]", np.array([1 + 2j, complex(0, -1)])),
    ("[18446744073709551615, 1]", np.uint64([2**64 - 1, 1])),
    ("[-9007199254740993]", np.int64([-(2**53) - 1])),
    ("array([], shape=(0, 3), dtype=float64)", np.zeros((0, 3))),
    ("array([1, 2], dtype=dtype(bfloat16))", np.array([1, 2], BF16)),
    ("array([1., 2.], dtype='>f4')", np.float32([1, 2])),
    ("np.float32(0.1)", np.float32(0.1)),
    ("tensor(3, device='cuda:0')", np.int64(3)),
    ("tensor([], size=(0, 2), dtype=torch.int8)", np.zeros((0, 2), np.int8)),
    ("Parameter containing:\ntensor([0.5000], requires_grad=True)", np.array([0.5])),
    ("Array([1, 2], dtype=int32, weak_type=True)", np.int32([1, 2])),
    ("tf.Tensor(\n[[1 2]\n [3 4]], shape=(2, 2), dtype=int32)", np.int32(SQUARE)),
    ("x torch.Size([2]) tensor([1, 2])", np.int64([1, 2])),
    (
        "2026-12-29T14:02:11.5Z [rank0]: out = tensor([[ 0.5000, -1.2500],\n"
        "2026-12-29T14:02:12.25Z [rank0]:         [ 0.1250,    -inf]], dtype=torch.bfloat16,\n"
        "2026-12-29T14:02:12.5Z [rank0]:        grad_fn=<AddmmBackward0>)",
        np.array([[0.5, -1.25], [0.125, -inf]], BF16),
    ),
    ("I1229 14:02:11.500 77 a.cc:9] [[1 2]\nI1229 14:02:11.501 77 a.cc:9]  [3 4]]", SQUARE),
    ("INFO:root:out [[1 2]\n [3 4]]\nINFO:root:done in 3 s", SQUARE),
    ("E       array([[1, 2],\nE              [3, 4]])", SQUARE),
    ("[12:00:01] [1/3] shape [2, 2]\n[12:00:02] [[1, 2],\n[12:00:02]  [3, 4]]", SQUARE),
    ("%c = arith.constant dense<[1.0, 0xFF800000]> : tensor<2xf32>", np.float32([1, -inf])),
    ('dense<"0x0000803F00000040"> : tensor<2x1xf32>', np.float32([[1], [2]])),
    ('dense<"0x803F"> : tensor<2xbf16>', np.array([1, 1], BF16)),
    ("dense<7> : tensor<2x2xi8>", np.full((2, 2), 7, np.int8)),
    ("dense<true> : tensor<i1>", np.True_),
    ("dense<> : tensor<0x2xui8>", np.zeros((0, 2), np.uint8)),
    ("dense<[(1.0,-2.0)]> : tensor<1xcomplex<f32>>", np.complex64([1 - 2j])),
    ("dense<[1.5]> : tensor<1xf8E4M3FN>", np.array([1.5], ml_dtypes.float8_e4m3fn)),
    ("s8[2,1,2] {\n{ /*i0=0*/\n  { 1, 2 }\n},\n{ /*i0=1*/\n  { 3, 4 }\n}\n}", np.int8(SQUARE[:, None])),
    ("%c = f32[2,2]{1,0} constant({ { 1, 2 }, { 3, 4 } })", np.float32(SQUARE)),
    ("pred[2] {1, 0}", np.array([True, False])),
    ("f16[] -inf", np.float16(-inf)),
    ("c64[1] {(1, 2)}", np.complex64([1 + 2j])),
    ("C (2x2):\n  1.500000  2.000000 \n  3.000000 -4.250000 \nPASSED\n", FLOATS),
    ("seed: 42\nrow 0: 1 2\nrow 1: 3 4\nfinished at 100 ns\n", SQUARE),
    ("12:00:01 start\n12:00:02 1 2\n12:00:03 3 4\n12:00:04 end", SQUARE),
    ("[  90 ns] 1 2\n[ 100 ns] 3 4", SQUARE),
    ("2026-12-29 12:00:01,123 INFO 1,2\n2026-12-29 12:00:02,456 INFO 3,4", SQUARE),
    ("[0] 1 2\n[1] 3 4", SQUARE),
    ("UVM_INFO tb.sv(12) @ 90: 1 2\nUVM_INFO tb.sv(12) @ 110: 3 4", SQUARE),
    (" (1.0e+00+2.0e+00j)  (3.0e+00-4.0e+00j)", np.array([1 + 2j, 3 - 4j])),
    ("out[0] = 1.5\nout[1] = 2\n", np.array([1.5, 2])),
    ("# Loading work.top\n# 1 2\n# 3 4\n", SQUARE),
    ("\x1b[32m1 2\x1b[0m\r3 4", SQUARE),
    ("1\n2\n3\n", np.int64([1, 2, 3])),
    ("1 -0 3", np.array([1, -0.0, 3])),
    ("2.5", np.float64(2.5)),
    ("0x1.8p+0 -nan(ind) 1", np.array([1.5, -nan, 1])),
    ("# out\n1.5e+00,2e0\n# half\n3,-4.25\n", FLOATS),
    ("\ufeffResults,\r\n,\r\nc0,c1\r\n1.5,2\r\n,\r\n3,\u22124.25\r\n", FLOATS),
    ("a;b\n1,5;2\n3;-4,25\n", FLOATS),
    ("a;b\n1.5;2\n3;-4.25\n", FLOATS),
    ("a\tb\n1,5\t2\n3\t-4,25\n", FLOATS),
    ('"a","b"\n"1,5","2"\n"3","-4,25"\n', FLOATS),
    ("1.5, 2,\n3, -4.25,\n", FLOATS),
    (",1.5,2\n,3,-4.25\n", FLOATS),
    ("TRUE,FALSE", np.array([True, False])),
    ('log: Tensor "x": shape = [1, 2]\nlog:   1 2\nlog: done', np.int64([[1, 2]])),
]  # fmt: skip

REFUSED = [
    ("tensor([[0, 1],\n [2, ..., 9]])", "line 2: the text is elided"),
    ("1 2\n...\n3 4", "line 2: the text is elided"),
    ("1 2 ... 8 9", "line 1: the text is elided"),
    ("1 2\n3 4\n...", "line 3: the text is elided"),
    (tp.format_tensor(np.arange(20)), "line 2: the text is elided"),
    (tp.format_tensor(np.zeros((9, 1, 1))), "elided"),
    (tp.format_tensor(SQUARE, at=slice(1)), "line 2: this is a window"),
    ("Tensor: shape = [2, 2]\n  1 2", "line 2: there are 1 rows"),
    ("Tensor: shape = [2]\n  1 --", "line 2: '--' is not a number"),
    ("[[1, 2],\n [3]]", "line 2: the lists are ragged"),
    ("[[1, 2],\n [3, 4, 5]]", "line 2: the lists are ragged"),
    ("[[1], 2]", "line 1"),
    ("[1, [2]]", "line 1"),
    ("[1,5 2,5]", "line 1: a comma"),
    ("[1,, 2]", "line 1"),
    ("[1,\n null]", "line 2: 'null' is not a number"),
    ("[1, True]", "'True' stands among numbers"),
    ("[[1, 2],\n [3, 4]", "line 1: the bracket that opens here is never closed"),
    (" [3, 4]])", "the start of the tensor may be cut off"),
    ("array([1, 2], dty", "cut short"),
    ("[1, 2]\n\n[3, 4]", "line 3: .* several"),
    ("[1, 2]\n3 4", "line 2: .* several"),
    ("1 2\n3 4\nsee [5]", "line 1: .* several"),
    ('{"a": [1, 2], "b": 3}', "JSON object"),
    ("[rank0]: [[1 2]\n[rank1]:  [3 4]]", "line 2"),
    ("[rank0]: 1 2\n[rank1]: 3 4", "line 2: it lacks the prefix"),
    ("A: 1 2\nB: 3 4", "line 2: it lacks the prefix"),
    ("row 0: 1 2\nrow 2: 3 4", "line 2: row 2 is not the next"),
    ("A\n1 2\nB\n3 4", "line 3: 'B' is not a number"),
    ("1 2\n3\n", "line 2: the rows are ragged"),
    ("1,2,3\n4,,6", "line 2: a cell is empty"),
    ("1,N/A\n3,4", "line 1: 'N/A' is not a number"),
    ("N/A 2 3\n3 4 5", "line 1: 'N/A' is not a number"),
    ("1,2\n#DIV/0!,4", "line 2: '#DIV/0!' is not a number"),
    ("1\n2\n#N/A", "line 3"),
    ("1,2\nTotal,3", "line 2: 'Total' is not a number"),
    ("1 2\n3 4.5e", "line 2: '4.5e' is not a number"),
    ("10:30 1 2\n10:31 3 4", "line 1: '10:30' is not a number"),
    ("about 1 2\n3 4", "line 1: 'about' is not a number"),
    ("1,2\nab,cd", "line 2: 'ab' is not a number"),
    ("a,b,c\n1,2,\n3,4,", "line 1: the column 'c' is empty"),
    ("1 2 3 [4]", "several"),
    ("[1 2] and 3 4 5", "several"),
    ('[["n/a", 1], [2, 3]]', "line 1: '\"n/a\"' is not a number"),
    ("cores 2 4\n" + "".join(f"step {n} loss 0.{n}\n" for n in range(20)), "20 fractions"),
    ("1_000 2", "line 1"),
    ("out: 1\n2\n3", "line 1"),
    (",a,b\n0,1.5,2\n1,3,4", "line 1: the first column has no heading"),
    ("0,1\n1.5,2.5", "line 1: these may be values or the numbers of the columns"),
    ("1.234;5\n6;7", "line 1: the '.' in '1.234' may mark decimals or thousands"),
    ("1;2\n1.234,5;7", "line 2: .* decimals or thousands"),
    ('5,"1,234"', "decimals or thousands"),
    ("1,05\n2,50", "line 1: the comma in '1,05'"),
    ("1\u00a0234", "one number or two"),
    ("1;2\n1 234;5", "line 2: '1 234' is not a number"),
    ("0x3fc00000 0x0", "may be an integer or a float's bits"),
    ("1 1e999", "'1e999' is beyond the range"),
    ("1 1E-999", "'1E-999' is beyond the range"),
    ("0.5 9007199254740993", "more digits than float64"),
    ("array([300], dtype=uint8)", "'300' is not a value of uint8"),
    ("array([1.5], dtype=int8)", "'1.5' is not a value of int8"),
    ("array([1e10], dtype=float16)", "'1e10' is not a value of float16"),
    ("array([1e-60], dtype=float32)", "is not a value of float32"),
    ("tensor([1.], dtype=torch.qint8)", "'qint8' is not a number type"),
    ("f32[3] {1, 2}", r"states shape \[3\], but its numbers make \[2\]"),
    ("dense<[1]>", "static type"),
    ('dense<"0x00"> : tensor<2xf32>', "1 bytes are not float32"),
    ("dense<0> : tensor<99999x99999xf32>", "past the limits"),
    ("[" * 65 + "1" + "]" * 65, "nested over 64 deep"),
    ("[" * 10**6 + "1", "nested over 64 deep"),
    ("1 2".encode("utf-16"), "UTF-16"),
    ("__import__('os').getcwd()", "holds no tensor"),
    ("exit code 0", "holds no tensor"),
    ("", "holds no tensor"),
]  # fmt: skip


def assert_same(array, wanted):
    assert (array.dtype, array.shape) == (wanted.dtype, wanted.shape)
    assert array.tobytes() == wanted.tobytes()


def short(value):
    return repr(value[:40]) if isinstance(value, str | bytes) else ""


@pytest.mark.parametrize(("text", "wanted"), READ, ids=short)
def test_it_reads(text, wanted):
    assert_same(tp.parse(text), wanted)


@pytest.mark.parametrize(("text", "cause"), REFUSED, ids=short)
def test_it_refuses_with_the_line_and_the_cause(text, cause):
    with pytest.raises(tp.TensorPrintError, match=cause):
        tp.parse(text)


def test_a_dtype_is_for_text_that_names_none():
    assert_same(tp.parse("0.1 2", dtype="BF16"), np.array([0.1, 2], BF16))
    assert_same(tp.parse("0x3fc00000", dtype="float32"), np.float32(1.5))
    assert_same(tp.parse("0xff 1.0e+00", dtype="int8"), np.int8([-1, 1]))
    assert tp.parse("0.1", dtype=np.longdouble) == np.longdouble("0.1")
    with pytest.raises(tp.TensorPrintError, match="says int8, not float32"):
        tp.parse("array([1], dtype=int8)", dtype="float32")
    with pytest.raises(tp.TensorPrintError, match="'257' is not a value of bfloat16"):
        tp.parse("256 257", dtype="bfloat16")


def test_what_is_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_CHARACTERS", 8)
    with pytest.raises(tp.TensorPrintError, match="the limit"):
        tp.parse("1 2 3 4 5")


def test_the_result_is_an_ordinary_array():
    array = tp.parse("1 2")
    array[0] = 5
    assert (repr(array), type(array + 1), type(array.sum())) == (
        "array([5, 2])",
        np.ndarray,
        np.int64,
    )


TYPES = [bool, np.int8, np.uint64, np.int64, np.float16, np.float32, np.float64, np.complex64, BF16]


def random_tensor(rng):
    dtype = np.dtype(TYPES[rng.integers(len(TYPES))])
    shape = tuple(rng.integers(1, 5, rng.integers(5)).tolist())
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    size = int(np.prod(shape))
    values = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).reshape(shape).copy()
    if dtype.kind not in "iu":
        with np.errstate(all="ignore"):
            if rng.random() < 0.5:
                values[...] = rng.normal(size=shape)
            values[np.isnan(values)] = nan  # Text keeps no payload.
    return values


def texts_of(tensor, rng):
    """Each with the shape that it can tell."""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique", linewidth=rng.integers(20, 99)):
        yield repr(tensor), tensor.shape
        yield str(tensor), tensor.shape
    options = {"show_indices": bool(rng.integers(2)), "tile": (2, 2) if rng.integers(2) else None}
    if tensor.ndim > 2:
        options["plane"] = sorted(rng.choice(tensor.ndim, 2, replace=False).tolist())
    for style in ("shortest", "hex")[: 1 + (tensor.dtype.kind in "fV")]:
        config = tp.TensorPrintConfig.unlimited(float_format=style, **options)
        yield tp.format_tensor("x", tensor, config), tensor.shape
    if tensor.dtype.kind != "c" and tensor.ndim:
        plain = tensor.astype(float) if tensor.dtype == BF16 else tensor
        yield json.dumps(plain.tolist(), indent=[None, 1][rng.integers(2)]), tensor.shape
        rows = plain.reshape(-1, plain.shape[-1]).tolist()
        for gap in (" ", ",", "\t"):
            text = "\n".join(gap.join(map(repr, row)) for row in rows)
            yield text, np.squeeze(rows).shape


@pytest.mark.parametrize("seed", range(8))
def test_round_trips(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        tensor = random_tensor(rng)
        for text, shape in texts_of(tensor, rng):
            logged = "\n".join(
                f"2026-01-02 10:00:{nth % 60:02}.{nth} [rank0]: {line}"
                for nth, line in enumerate(text.split("\n"))
            )
            # One number after a prefix is a remark.
            for each in (text, logged)[: 1 + (tensor.size > 1)]:
                read = tp.parse(each, dtype=tensor.dtype)
                assert (read.shape, read.tobytes()) == (shape, tensor.tobytes()), each


@pytest.mark.parametrize("seed", range(4))
def test_damaged_text_is_read_or_refused_with_our_own_error(seed):
    rng = np.random.default_rng(seed)
    marks = '[]{}(),;.\n\t "-e0x:<>j#'
    for text, _ in READ * 8:
        at = rng.integers(len(text))
        damaged = (
            text[:at]
            + marks[rng.integers(len(marks))] * rng.integers(2)
            + text[at + rng.integers(3) :]
        )
        try:
            tp.parse(damaged)
        except tp.TensorPrintError as error:
            assert str(error).startswith(("line ", "the text holds no tensor")), damaged
