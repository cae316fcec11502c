"""Cell texts against slow twins written with fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import BF16, NARROW_FLOATS, NARROW_INTS, NUMPY_INTS, as_floats, cells, every_code

import tensorprint as tp


def with_point(whole, precision):
    digits = str(whole).rjust(precision + 1, "0")
    return f"{digits[:-precision]}.{digits[-precision:]}" if precision else digits


def decade(size):
    exponent = int((size.numerator.bit_length() - size.denominator.bit_length()) * 0.30103) - 2
    while Fraction(10) ** (exponent + 1) <= size:
        exponent += 1
    return exponent


def slow_scientific(size, precision):
    exponent = decade(size) if size else 0
    whole = round(size / Fraction(10) ** (exponent - precision))
    if whole == 10 ** (precision + 1):
        whole, exponent = whole // 10, exponent + 1
    return f"{with_point(whole, precision)}e{exponent:+03d}"


def slow_cells(values, style, precision, signed_nan=True):
    largest = max((abs(v) for v in values if np.isfinite(v)), default=0)
    if style == "auto" and 0 < largest < min(0.01, 10.0 ** (1 - precision)):
        style = "scientific"
    for value in values:
        sign = "-" * bool(np.signbit(value))
        if not np.isfinite(value):
            yield sign * signed_nan + "nan" if np.isnan(value) else sign + "inf"
            continue
        size = abs(Fraction(*value.as_integer_ratio()))
        whole = round(size * 10**precision)
        if style == "scientific" or (style == "auto" and size >= 10**12):
            yield sign + slow_scientific(size, precision)
        elif style == "auto" and size and not whole:
            yield sign + slow_scientific(size, 0)
        else:
            yield sign + with_point(whole, precision)


@pytest.mark.parametrize("style", ["auto", "fixed", "scientific"])
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code(dtype, style):
    values = as_floats(every_code(dtype))
    wanted = slow_cells(values.tolist(), style, 3, signed_nan=bool(np.isnan(values).sum() > 1))
    assert cells(every_code(dtype), float_format=style) == list(wanted)


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code_in_hex(dtype):
    texts = cells(every_code(dtype), float_format="hex")
    assert [int(text, 16) for text in texts] == list(range(len(texts)))
    assert len(set(map(len, texts))) == 1


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code_in_shortest_reads_back_and_has_no_spare_digit(dtype):
    values = as_floats(every_code(dtype))
    texts = dict(
        zip(values.tolist(), cells(every_code(dtype), float_format="shortest"), strict=True)
    )
    ladder = sorted(Fraction(v) for v in texts if 0 < v < math.inf)
    top = ladder[-1] + max(ladder[-1] - ladder[-2], ladder[-1] * (ladder[-1] == 2 * ladder[-2]))
    for below, value, above in zip([0, *ladder], ladder, [*ladder[1:], top], strict=False):
        text, low, high = texts[float(value)], (below + value) / 2, (value + above) / 2
        assert texts.get(-float(value), f"-{text}") == f"-{text}"
        assert low <= Fraction(text) <= high
        if Fraction(text) in (low, high):
            assert value / (above - value) % 2 == 0
        if value.denominator == 1 and value < 10**16:
            assert text == str(value)
        elif (digits := len(text.partition("e")[0].replace(".", "").lstrip("0"))) > 1:
            step = Fraction(10) ** (decade(value) - digits + 2)
            assert not any(low < n * step < high for n in (value // step, value // step + 1))


@given(
    st.sampled_from([np.float32, np.float64]).flatmap(lambda t: arrays(t, st.integers(1, 20))),
    st.sampled_from(["auto", "fixed", "scientific"]),
    st.integers(0, 17),
    st.sampled_from([1, 130]),
)
def test_wide_floats_on_the_scalar_and_the_vector_path(values, style, precision, repeats):
    wanted = list(slow_cells(as_floats(values).tolist(), style, precision)) * repeats
    text = tp.format_tensor(
        np.tile(values, repeats), col_limit=None, float_format=style, float_precision=precision
    )
    width = max(map(len, wanted))
    assert text.split("\n")[1] == " " + "".join(" " + cell.rjust(width) for cell in wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("precision", [0, 1, 3, 6, 13])
@pytest.mark.parametrize("style", ["fixed", "scientific"])
def test_ties_and_their_neighbours_round_as_c_does(dtype, precision, style):
    ties = np.r_[
        (np.arange(-600, 600) + 0.5) / 10**precision, np.arange(512) / 64, 10.0 ** np.arange(-20, 9)
    ]
    ties = ties.astype(dtype)
    values = np.r_[ties, np.nextafter(ties, dtype(9e9)), np.nextafter(ties, dtype(-9e9))]
    wanted = list(slow_cells(values.tolist(), style, precision))
    assert cells(values, float_format=style, float_precision=precision) == wanted


@pytest.mark.parametrize("style", ["auto", "fixed", "scientific"])
@pytest.mark.parametrize("precision", [0, 25])
def test_longdouble_is_not_rounded_to_double(style, precision):
    one = np.longdouble(1)
    values = np.array([one / 3, -(one + np.finfo(one).eps), 2.5, 0, np.finfo(one).tiny, np.nan])
    wanted = list(slow_cells(values, style, precision))
    assert cells(values, float_format=style, float_precision=precision) == wanted
    assert np.longdouble(cells(values, float_format="shortest")[1]) == values[1]


@pytest.mark.parametrize("dtype", NUMPY_INTS + NARROW_INTS)
@pytest.mark.parametrize("repeats", [1, 50])
def test_integers(dtype, repeats):
    low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    numbers = [low, high, 0, low // 7, high // 3] * repeats
    assert cells(np.array(numbers, dtype)) == list(map(str, numbers))


@pytest.mark.parametrize(
    ("tensor", "options", "wanted"),
    [
        ([1.0, 1e-5, -0.0, 2e12], {}, "1.000 1e-05 -0.000 2.000e+12"),
        ([0.009, 0.0], {}, "9.000e-03 0.000e+00"),
        ([0.009], {"float_precision": 4}, "0.0090"),
        (np.float16([65504, 0.1]), {"float_format": "shortest"}, "65504 0.1"),
        (np.array([0.1, 1e20], BF16), {"float_format": "shortest"}, "0.1 1e+20"),
        (np.float32([0.1, 1e-7, 2**30]), {"float_format": "shortest"}, "0.1 1e-07 1073741824"),
        ([-np.nan, -np.inf], {"signed_nan": False, "nan_str": "N", "inf_str": "∞"}, "N -∞"),
        ([True, False], {}, "True False"),
        ([1 - 2j, complex(np.nan, np.inf)], {}, "1.000-2.000j nan+infj"),
        (np.complex64([1]), {"float_format": "hex"}, "0x3f800000+0x00000000j"),
        (np.array([1.5, -2], ">f4"), {"float_format": "hex"}, "0x3fc00000 0xc0000000"),
        (np.array([0x3FC0], ">u2").view(np.dtype(BF16).newbyteorder(">")), {}, "1.500"),
        (np.ma.array(np.array([1e30, 2], BF16), mask=[1, 0]), {}, "-- 2.000"),
        (np.ma.masked, {}, "--"),
        ([2**63, -1, 10**30], {}, f"{2**63} -1 {10**30}"),
        ([2**63, -1], {}, f"{2**63} -1"),
        ([np.arange(2), np.arange(2)], {}, "0 1 0 1"),
        (np.array(["a\nb", "", "x" * 99]), {}, f"a\\nb '' {'x' * 19}...{'x' * 18}"),
        (np.array(["2020-01-02"], "M8[D]"), {}, "2020-01-02"),
        ([None, 1.5], {}, "None 1.5"),
        (np.array([[1, 2]]).view(np.matrix), {}, "1 2"),
    ],
)
def test_examples(tensor, options, wanted):
    assert cells(tensor, **options) == wanted.split()


def test_narrow_complex_types_keep_both_parts():
    for name in {"complex32", "bcomplex32"} & set(dir(ml_dtypes)):
        assert cells(np.complex64([1 + 2j]).astype(getattr(ml_dtypes, name))) == ["1.000+2.000j"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integers_in_hex_are_their_stored_bytes(dtype, rng):
    values = np.frombuffer(rng.bytes(300 * np.dtype(dtype).itemsize), dtype)
    big_endian = values.astype(values.dtype.newbyteorder(">"))
    stored = [f"0x{big_endian[n : n + 1].tobytes().hex()}" for n in range(values.size)]
    assert cells(values, int_format="hex") == stored


def test_hex_integers_leave_floats_and_bools_alone():
    assert cells(np.array([-8, -1, 7], ml_dtypes.int4), int_format="hex") == ["0x8", "0xf", "0x7"]
    assert cells([1.5], int_format="hex") == ["1.500"]
    assert cells([True], int_format="hex") == ["True"]
