"""What a kernel writes, and the memory that it is given."""

import ctypes
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tensorprint as tp
from tensorprint.harness import check_kernel


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def first_finding(result):
    assert result.verdict == "wrong"
    return result.findings[0].message


def double_into(x, out):
    out[...] = 2 * x


def test_an_argument_that_the_reference_writes_is_an_output():
    def update(cache, key, slots, shift=0):
        cache[slots + shift] = key

    inputs = [normal(64, 8), normal(2, 8, seed=1), np.array([3, 9])]
    before = [x.copy() for x in inputs]
    assert check_kernel(update, update, inputs).ok
    for wrong in (
        lambda *all: None,
        lambda *all: update(*all, shift=1),
        lambda cache, key, slots: update(cache, key * 1.0001, slots),
        lambda cache, key, slots: (update(cache, key, slots), cache[40].fill(0))[0],
    ):
        assert not check_kernel(wrong, update, inputs, probe=False).ok
    message = first_finding(
        check_kernel(lambda *all: (update(*all), all[0][40].fill(0))[0], update, inputs)
    )
    assert "changes cache[40], which the reference leaves" in message
    assert all((x == y).all() for x, y in zip(inputs, before, strict=True))


@pytest.mark.parametrize("start", [np.zeros_like, lambda x: 2 * x, np.ones_like])
def test_a_buffer_is_poisoned_whatever_it_held(start):
    def leaves_tail(x, out):
        out[:, :32] = 2 * x[:, :32]

    def adds(x, out):
        out += 2 * x

    inputs = [x := normal(4, 40), start(x)]
    assert check_kernel(lambda x, out: np.add(x, x, out=out), double_into, inputs).ok
    assert "never writes out[:, 32:40]" in first_finding(
        check_kernel(leaves_tail, double_into, inputs)
    )
    assert "adds to what out held" in first_finding(check_kernel(adds, double_into, inputs))


def test_a_buffer_that_the_reference_reads_keeps_its_values():
    def accumulate(x, out):
        out += 2 * x

    inputs = [normal(4, 40), normal(4, 40, seed=1)]
    assert check_kernel(accumulate, accumulate, inputs).ok
    assert not check_kernel(double_into, accumulate, inputs).ok


def test_an_integer_buffer_is_poisoned_too():
    def reference(x, out):
        out[...] = x > 0

    def sets_only_ones(x, out):
        out[x > 0] = 1

    inputs = [normal(32), np.zeros(32, np.int32)]
    assert check_kernel(reference, reference, inputs).ok
    assert "never writes" in first_finding(check_kernel(sets_only_ones, reference, inputs))


def test_scratch_names_what_may_be_overwritten():
    def kernel(logits):
        return np.exp(logits, out=logits).sum(1)

    def reference(logits):
        return np.exp(logits).sum(1)

    assert "scratch=('logits',)" in first_finding(check_kernel(kernel, reference, [normal(4, 9)]))
    assert check_kernel(kernel, reference, [normal(4, 9)], scratch=("logits",)).ok
    with pytest.raises(tp.TensorPrintError, match="did you mean 'logits'"):
        check_kernel(kernel, reference, [normal(4, 9)], scratch=("logit",))


def test_a_tensor_inside_an_object_is_watched():
    class Cache:
        def __init__(self):
            self.keys = normal(4, 8)

    def append(cache, key):
        cache.keys = np.concatenate([cache.keys, key])
        return key * 2

    assert check_kernel(append, append, [Cache(), normal(1, 8)]).ok
    assert not check_kernel(lambda cache, key: key * 2, append, [Cache(), normal(1, 8)]).ok


BASE = normal(12, 24)
VIEWS = [BASE.T, BASE[::-1, 1::2], BASE[:, 3:7], np.broadcast_to(BASE[0], (5, 24)), BASE[2, 1:]]


@pytest.mark.parametrize("view", VIEWS)
def test_the_kernel_gets_the_layout_that_was_given(view):
    seen = set()

    def kernel(x, y):
        seen.add((x.strides, x.ctypes.data % 256, x.ctypes.data - y.ctypes.data))
        return x * 2

    assert check_kernel(kernel, lambda x, y: x * 2, [view, BASE]).ok
    assert seen == {(view.strides, view.ctypes.data % 256, view.ctypes.data - BASE.ctypes.data)}


def test_a_failure_that_needs_aliasing_names_it():
    def reverse(x, out):
        for nth in range(len(x)):
            out[nth] = x[-1 - nth]

    def reference(x, out):
        out[...] = x[::-1].copy()

    x = normal(16)
    assert check_kernel(reverse, reference, [x, x.copy()]).ok
    assert check_kernel(reference, reference, [x, x]).ok
    assert "x and out share memory" in first_finding(check_kernel(reverse, reference, [x, x]))


@pytest.mark.parametrize(
    ("offset", "words"),
    [
        (-2, "up to 2 before its start"),
        (4, "in the gaps"),
        (11 * 24 + 4 + 6, "up to 7 past its end"),
    ],
)
def test_a_write_in_a_guard_band_is_located(offset, words):
    def kernel(x):
        as_strided(x, (2,), (4 * offset,))[1] = 0
        return x * 2

    result = check_kernel(kernel, lambda x: x * 2, [BASE[:, :4]])
    assert "outside x" in first_finding(result) and words in first_finding(result)


def test_what_the_bands_hold_is_not_blamed_on_the_kernel():
    def padded(x):
        return as_strided(x, (len(x), 8))

    x = BASE[:, :6]
    assert check_kernel(
        lambda x: (padded(x) * (np.arange(8) < 6)).sum(1, dtype="f4"), lambda x: x.sum(1), [x]
    ).ok
    result = check_kernel(lambda x: np.exp(padded(x)).sum(1), lambda x: np.exp(x).sum(1), [x])
    assert any("reads outside x" in finding.message for finding in result.findings)
    assert not any(word in str(result).split("\n\n")[0] for word in ("NaN", "overflow"))


def test_a_wrong_row_stride_is_laid_to_the_layout():
    result = check_kernel(
        lambda x: as_strided(x, strides=(32, 4)) * 2, lambda x: x * 2, [BASE[:, :8]]
    )
    assert "x has the strides (24, 1), not (8, 1)" in first_finding(result)


def test_new_memory_never_holds_the_right_result():
    def kernel(x):
        out, whole = np.empty_like(x), len(x) // 8 * 8
        np.multiply(x[:whole], 2, out=out[:whole])
        return out

    for size in range(21, 3000, 98):
        assert not check_kernel(kernel, lambda x: 2 * x, [normal(size)], probe=False).ok
    assert "never writes out[16:21]" in first_finding(
        check_kernel(kernel, lambda x: 2 * x, [normal(21)])
    )
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = """
    #include <stdlib.h>
    int twice(const float *x, float *out, long n) {
        if (n % 8) abort();
        for (long i = 0; i < n; i++) out[i] = 2 * x[i];
        return 7;
    }
    int one_too_many(const float *x, float *out, long n) { out[n] = 0; return twice(x, out, n); }
    int first_64(const float *x, float *out, long n) { return twice(x, out, n > 64 ? 64 : n); }
    """
    path = tmp_path_factory.mktemp("c") / "kernels.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True
    )
    loaded, floats = ctypes.CDLL(path), np.ctypeslib.ndpointer(np.float32, flags="C")
    for name in ("twice", "one_too_many", "first_64"):
        getattr(loaded, name).argtypes = [floats, floats, ctypes.c_long]
    return loaded


def test_a_c_kernel_needs_no_wrapper_and_keeps_its_alignment(library):
    def check(kernel, **options):
        def make(n):
            return [normal(n), np.zeros(n, np.float32), n]

        return check_kernel(kernel, lambda x, out, n: double_into(x, out), make, **options)

    assert check(library.twice, sizes={"n": 72}).ok
    result = check(library.twice, sizes={"n": range(8, 4096, 8)}, explore=True)
    assert result.ok and "refused" in str(result), str(result)
    assert "up to 1 past its end" in first_finding(check(library.one_too_many, sizes={"n": 72}))
    result = check(library.first_64, sizes={"n": 200})
    assert "never writes out[64:200]" in first_finding(result) and "n > 64" in str(result)
