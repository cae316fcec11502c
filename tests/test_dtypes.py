import ml_dtypes
import numpy as np
import pytest
from support import NARROW_FLOATS, as_floats, every_code

from tensorprint import dtypes


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_the_table_describes_the_real_codes(dtype):
    layout, limits = dtypes.info(np.dtype(dtype)).format, ml_dtypes.finfo(dtype)
    values = as_floats(every_code(dtype))
    assert (layout.bits, layout.mantissa_bits) == (limits.bits, limits.nmant)
    assert (layout.largest, layout.min_exponent) == (float(limits.max), limits.minexp)
    assert layout.has_infinity == np.isinf(values).any()
    assert layout.nan_codes == {0: "none", 1: "one"}.get(np.isnan(values).sum(), "signed")
    ladder = np.unique(values[np.isfinite(values) & (values >= 0)])
    assert np.array_equal(layout.spacing(ladder[:-1]), np.diff(ladder))
    assert np.array_equal(as_floats(dtypes.widen(every_code(dtype))), values, equal_nan=True)


def test_rounding_happens_once_and_ties_to_even():
    values = np.array([1 + 2**-8 + 2**-30, 1 + 2**-8, 1 + 3 * 2**-8])
    assert dtypes.FLOAT_FORMATS["bfloat16"].rounded(values).tolist() == [1 + 2**-7, 1, 1 + 2**-6]


@pytest.mark.parametrize("bits", [1, 2, 4, 6])
def test_unpacking_against_one_big_integer(bits, rng):
    packed = rng.integers(0, 256, 11, np.uint8)
    stream = int.from_bytes(packed.tobytes(), "little")
    wanted = [(stream >> (bits * n)) % 2**bits for n in range(88 // bits)]
    assert dtypes.unpack_bits(packed, bits).tolist() == wanted


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("i4", "int32"),
        ("I4", "int4"),
        ("u1", "uint8"),
        ("U8", "uint8"),
        ("<i8", "int64"),
        ("i32", "int32"),
        ("f16", "float16"),
        ("bf16", "bfloat16"),
    ],
)
def test_spellings_in_bytes_and_in_bits(spelling, name):
    assert dtypes.parse_dtype(spelling).name == name


@pytest.mark.parametrize("spelling", ["i8", "u8"])
def test_a_spelling_that_could_be_either_is_refused(spelling):
    with pytest.raises(ValueError, match="int8 or NumPy's u?int64"):
        dtypes.parse_dtype(spelling)
