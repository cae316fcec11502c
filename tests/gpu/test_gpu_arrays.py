"""Arrays of torch, JAX, CuPy and Numba on a GPU give what their copies on the host give."""

import numpy as np
import pytest
import torch

import tensorprint as tp
from tensorprint.harness import check_kernel

pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
BUGS = {
    "scale": lambda x: x * 2,
    "transpose": lambda x: x.T.copy(),
    "roll": lambda x: np.roll(x, 3, 1),
    "shuffle": lambda x: np.random.default_rng(0).permutation(x.ravel()).reshape(x.shape),
    "unwritten tail": lambda x: np.where(np.arange(512) < 508, x, 0),
    "NaN": lambda x: np.where(np.arange(512)[:, None] == 7, np.nan, x),
    "rounding": lambda x: x.astype(np.float16).astype(np.float32),
}
EXPECTED = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)


@pytest.fixture(params=["torch", "jax", "cupy", "numba"])
def put(request):
    if request.param == "torch":
        return lambda x: torch.from_numpy(x).to("cuda")
    if request.param == "numba":
        return pytest.importorskip("numba.cuda").to_device
    return pytest.importorskip({"jax": "jax.numpy", "cupy": "cupy"}[request.param]).asarray


@pytest.mark.parametrize("bug", BUGS)
def test_the_figures_and_the_cause_are_the_same(put, bug):
    actual = BUGS[bug](EXPECTED)
    here = tp.compare(actual, EXPECTED)
    for there in (tp.compare(put(actual), put(EXPECTED)), tp.compare(put(actual), EXPECTED)):
        assert (there.mismatches, there.max_abs_error) == (here.mismatches, here.max_abs_error)
        assert there.worst.index == here.worst.index
        assert [x.kind for x in there.findings] == [x.kind for x in here.findings]


def test_the_text_is_the_same(put):
    values = BUGS["NaN"](np.tril(EXPECTED))
    assert tp.format_tensor(put(values)) == tp.format_tensor(values)
    there, here = (tp.render(x).split("\n")[1:] for x in (put(values), values))
    assert there == here


def test_subnormals_are_not_flushed(put):
    tiny = np.full((128, 128), 1e-42, np.float32)
    assert not tp.compare(put(tiny), put(tiny * 2), tp.Tolerance(0, 0)).ok
    assert tp.summarize(put(tiny)).zeros == 0


def test_two_frameworks_in_one_comparison(put):
    expected = torch.from_numpy(EXPECTED).to("cuda")
    tp.assert_equal(put(EXPECTED), expected)
    assert tp.compare(expected, put(EXPECTED * 2)).findings[0].kind == "scaled"


@pytest.mark.parametrize("library", ["jax.numpy", "cupy"])
def test_a_kernel_gets_arrays_of_its_own_kind(library):
    xp = pytest.importorskip(library)
    x = xp.asarray(EXPECTED[:32, :100])

    def softmax(x, columns=100):
        powers = xp.exp(x - x.max(1, keepdims=True))
        return powers / powers[:, :columns].sum(1, keepdims=True)

    def reference(x):
        return xp.exp(x - xp.log(xp.exp(x).sum(1, keepdims=True)))

    check_kernel(softmax, reference, [x]).assert_ok()
    assert check_kernel(lambda x: softmax(x, 96), reference, [x]).verdict == "wrong"


def test_a_cupy_graph_survives_a_print():
    cupy = pytest.importorskip("cupy")
    x, stream = cupy.ones(4), cupy.cuda.Stream(non_blocking=True)
    doubled = x * 2
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        cupy.multiply(x, 4, out=doubled)
        assert "CUDA graph is being captured" in tp.format_tensor(doubled)
        stream.end_capture().launch()
        tp.assert_equal(doubled, np.full(4, 4.0))


def test_work_follows_the_current_stream():
    x = torch.zeros(512, 512, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        assert not tp.compare(x, np.zeros((512, 512), np.float32)).ok
        torch.cuda._sleep(200_000_000)
        x += 1
        assert "2.000" in tp.format_tensor(x)


def test_a_tensor_with_over_two_billion_elements():
    expected = torch.zeros(2**16 + 1, 2**15, dtype=torch.uint8, device="cuda")
    actual = expected.clone()
    actual[-1, -2] = 3
    result = tp.compare(actual, expected)
    assert (result.mismatches, result.worst.index) == (1, (2**16, 2**15 - 2))
