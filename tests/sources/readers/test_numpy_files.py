import math
import os
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import BF16, NARROW_FLOATS, assert_reads_like, every_code, filled_shapes, peak_bytes

import tensorprint as tp

NUMBERS = np.arange(5 * 30 * 40).reshape(5, 30, 40)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array",
    [
        NUMBERS,
        np.asfortranarray(NUMBERS),
        NUMBERS.astype(">f4"),
        np.array(2.5),
        np.zeros((0, 3)),
        np.array(["a", "é"]),
        NUMBERS * 1j,
    ],
)
def test_as_numpy_saves_them(tmp_path, save, array, small_blocks):
    path = tmp_path / ("x.npy" if save is np.save else "x.npz")
    save(path, array)
    loaded = tp.load(path) if save is np.save else tp.load(path)["arr_0"]
    assert_reads_like(loaded, array)
    assert np.array_equal(np.asarray(loaded), array)


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_narrow_types_keep_their_bits(tmp_path, dtype):
    np.save(tmp_path / "x.npy", every_code(dtype))
    np.savez(tmp_path / "x.npz", x=every_code(dtype), other=np.int16([1]))
    archive = tp.load(tmp_path / "x.npz", dtype=dtype)
    assert archive["other"].dtype == np.int16
    for loaded in (tp.load(tmp_path / "x.npy", dtype=dtype), archive["x"]):
        assert loaded.dtype == dtype
        assert np.asarray(loaded).tobytes() == every_code(dtype).tobytes()


def test_an_untold_type_is_not_guessed(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones(2, BF16))
    with pytest.raises(tp.TensorPrintError, match="--dtype"):
        tp.load(tmp_path / "x.npz")["x"]


@given(filled_shapes, st.data(), st.sampled_from([0, 8192]))
def test_raw_dumps_with_any_strides(tmp_path, shape, data, seek_cost):
    strides = [data.draw(st.integers(-20, 20)) for _ in shape]
    descriptor = tp.TensorDescriptor("int32", shape, strides)
    memory = b"odd" + np.arange(descriptor.space, dtype=np.int32).tobytes()
    (tmp_path / "dump").write_bytes(memory)
    loaded = tp.load(tmp_path / "dump", dtype="I32", shape=shape, strides=strides, offset=3)
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorprint.sources.readers.stored._SEEK_COST", seek_cost)
        assert np.array_equal(loaded[index], descriptor.view(memory, 3)[index])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--dtype and --shape"),
        ({"dtype": "FP32"}, "do not divide"),
        ({"dtype": "FP32", "shape": [4]}, "truncated"),
        ({"dtype": "U8", "shape": [2]}, "check the dtype"),
        ({"dtype": "U8", "offset": 9}, "use 0 to 5"),
        ({"dtype": object, "shape": [1]}, "number type"),
    ],
)
def test_a_raw_dump_that_does_not_fit_is_refused_and_left_alone(tmp_path, options, words):
    (tmp_path / "x.bin").write_bytes(b"12345")
    with pytest.raises(tp.TensorPrintError, match=words):
        tp.load(tmp_path / "x.bin", **options)
    assert (tmp_path / "x.bin").read_bytes() == b"12345"


@pytest.mark.parametrize("fortran_order", [False, True])
def test_a_huge_file_costs_what_is_shown(tmp_path, fortran_order):
    shape = (10**5, 10**5)
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": fortran_order, "shape": shape}
        )
        file.truncate(file.tell() + 4 * math.prod(shape))
    loaded = tp.load(tmp_path / "x.npy")
    assert peak_bytes(lambda: tp.format_tensor(loaded)) < 2e6


def test_a_compressed_member_reads_in_any_order(tmp_path, rng):
    values = rng.integers(0, 9, (3000, 1000))
    np.savez_compressed(tmp_path / "x.npz", x=values)
    loaded = tp.load(tmp_path / "x.npz")["x"]
    for row in [2999, 0, *rng.integers(0, 3000, 60)]:
        assert np.array_equal(loaded[row], values[row])


def test_a_file_that_shrinks_is_an_error_not_a_crash(tmp_path):
    np.save(tmp_path / "x.npy", NUMBERS)
    loaded = tp.load(tmp_path / "x.npy")
    os.truncate(tmp_path / "x.npy", 200)
    with pytest.raises(tp.TensorPrintError, match="shorter"):
        tp.format_tensor(loaded)


def test_files_as_users_have_them(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.5], ml_dtypes.float8_e5m2))
    with zipfile.ZipFile(tmp_path / "folder.zip", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
        archive.writestr("__MACOSX/._x.npy", b"fork")
    assert list(tp.load(tmp_path / "folder.zip")) == ["x"]
    assert tp.load((tmp_path / "x.npy").rename(tmp_path / "no_suffix"))[0] == 1.5
    (tmp_path / "w.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(tp.TensorPrintError, match="git lfs pull"):
        tp.load(tmp_path / "w.safetensors")
    with pytest.raises(FileNotFoundError):
        tp.load(tmp_path / "absent.npy")
