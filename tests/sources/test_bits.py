import numpy as np
import pytest

import tensorprint as tp


def values_of(tensor):
    return np.asarray(tensor).astype(float).tolist()


@pytest.mark.parametrize(
    ("dtype", "stored", "wanted"),
    [
        ("float4_e2m1fn", [0x72], [1, 6]),
        ("float4_e2m1fn", [2, 7], [1, 6]),
        ("float4_e2m1fn_x2", [2, 7], [1, 0, 6, 0]),
        ("float4_e2m1fn_x1", [0, 0], [0, 0]),
        ("int4", [0x7F], [-1, 7]),
        ("int4", [0xFF, 0x07], [-1, 7]),
        ("uint4", [0x7F], [15, 7]),
        ("uint2", [0b11100100], [0, 1, 2, 3]),
        ("int2", [0b01101100], [0, -1, -2, 1]),
    ],
)
def test_the_high_bits_or_the_name_tell_the_packing(tmp_path, dtype, stored, wanted):
    np.save(tmp_path / "a.npy", np.uint8(stored))
    np.savez(tmp_path / "a.npz", x=np.uint8(stored))
    np.uint8(stored).tofile(tmp_path / "a.bin")
    assert values_of(tp.load(tmp_path / "a.npy", dtype=dtype)) == wanted
    assert values_of(tp.load(tmp_path / "a.npz", dtype=dtype)["x"]) == wanted
    assert values_of(tp.load(tmp_path / "a.bin", dtype=dtype)) == wanted
    assert values_of(tp.load(tmp_path / "a.bin", dtype=dtype, shape=[len(wanted)])) == wanted


def test_where_nothing_tells_the_error_names_the_way(tmp_path):
    np.save(tmp_path / "zeros.npy", np.zeros(4, "u1"))
    np.uint8([0x72, 0x72]).tofile(tmp_path / "a.bin")
    for name, shape in (("zeros.npy", None), ("a.bin", [2])):
        with pytest.raises(tp.TensorPrintError, match="float4_e2m1fn_x2 for packed.*_x1"):
            tp.load(tmp_path / name, dtype="FP4", shape=shape)
    assert values_of(tp.load(tmp_path / "a.bin", dtype="float4_e2m1fn_x2", shape=[2])) == [
        1,
        6,
        1,
        6,
    ]
