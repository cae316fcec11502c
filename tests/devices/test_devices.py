"""Work on a device gives what the host gives, and little crosses over."""

import io

import jax
import ml_dtypes
import numpy as np
import pretend_gpu
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_floats

import tensorprint as tp
from tensorprint.comparison.measure import proves_close
from tensorprint.comparison.options import CompareOptions, prepare
from tensorprint.sources.resolve import as_source
from tensorprint.summary.downsample import downsample

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu complex64""".split()  # noqa: SIM905
RULES = [
    tp.Tolerance(0, 0),
    tp.Tolerance(1.3e-6, 1e-5),
    tp.Tolerance(0.125, 0),
    tp.Tolerance(0, 0.25),
    tp.Tolerance(0.5, 1),
    tp.Ulp(1),
    tp.Bitwise(),
    tp.RelativeL2(0.1),
]
EDGES = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 1e-310, 3e38, 1e300, 2.0**53, 0.25, 1.125]


def on_torch(device):
    def put(array):
        whole = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
        return whole.to(device).view(getattr(torch, array.dtype.name))

    return put


def on_jax(array):
    with jax.enable_x64(True):
        return jax.numpy.asarray(array)


@pytest.fixture(autouse=True)
def listed_device(monkeypatch):
    monkeypatch.setattr("tensorprint.sources.adapters.torch._IEEE_DEVICES", {"cuda", "pretend"})


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("tensorprint.sources.devices.BLOCK_SIZE", 32)
    monkeypatch.setattr("tensorprint.sources.devices.LEAST_BYTES", 0)


@pytest.fixture(params=["pretend", "no float64", pytest.param("cuda", marks=needs_gpu)])
def put(request, monkeypatch, tiny_blocks):
    if request.param == "no float64":
        monkeypatch.setattr("tensorprint.sources.adapters.torch._IEEE_DEVICES", set())
    return on_torch("cuda" if request.param == "cuda" else pretend_gpu.DEVICE)


def drawn_pair(name, shape, seed):
    """Mostly alike, with values at the edges of the type and of the tolerances."""
    rng, dtype = np.random.default_rng(seed), np.dtype(getattr(ml_dtypes, name, name))
    expected = rng.integers(-64, 64, shape) / 8 * rng.choice([1, 1, 1e-3, 1e6])
    actual = np.where(rng.random(shape) < rng.choice([0, 0.05, 1]), expected * 1.125, expected)
    actual += rng.choice([0, 0, 0.25]) * (rng.random(shape) < 0.2)
    with np.errstate(all="ignore"):
        sides = [
            side.astype(np.int64 if dtype.kind in "iu" else float) for side in (actual, expected)
        ]
        edges = EDGES if dtype.kind not in "iu" else [2**53 + 1, 2**53, 2**63 - 1, -(2**63), -1]
        for _ in range(rng.integers(3)):
            at, chosen = rng.integers(expected.size), rng.choice(edges, 2)
            sides[0].flat[at], sides[1].flat[at] = chosen[0], chosen[rng.integers(2)]
        return [side.astype(dtype) for side in sides]


def assert_same_comparison(sides, moved, rule, equal_nan):
    there, here = (
        tp.compare(*s, rule, equal_nan=equal_nan, diagnose=False) for s in (moved, sides)
    )
    for figure in ("ok", "mismatches", "max_abs_error", "max_rel_error", "max_ulp_error"):
        assert getattr(there, figure) == getattr(here, figure), figure
    assert here.ok or not proves_close(prepare(*moved, CompareOptions(rule, equal_nan=equal_nan)))
    found, wanted = there._record.result, here._record.result
    if here.mismatches:
        assert (there.worst.index, found.box) == (here.worst.index, wanted.box)
        assert [each.index for each in found.first_mismatches] == [
            each.index for each in wanted.first_mismatches
        ]
        assert found.counts.tolist() == wanted.counts.tolist()
        assert np.array_equal(found.nonfinite_counts, wanted.nonfinite_counts)


def assert_same_summary(array, moved):
    there, here = tp.summarize(moved), tp.summarize(array)
    for figure in ("min", "max", "zeros", "nans", "infs", "first_nonfinite"):
        assert getattr(there, figure) == getattr(here, figure), figure
    for found, wanted in ((there.mean, here.mean), (there.std, here.std)):
        assert found == wanted or found == pytest.approx(wanted, rel=1e-3, abs=0)


shapes = st.sampled_from([(70,), (9, 11), (3, 5, 7), (2, 1, 40), (40, 1)])


@settings(max_examples=200)
@given(
    name=st.sampled_from(TYPES),
    shape=shapes,
    seed=st.integers(0, 10**6),
    rule=st.sampled_from(RULES),
    equal_nan=st.booleans(),
    placed=st.sampled_from(["both", "both", "actual", "expected", "transposed"]),
)
def test_a_device_gives_the_figures_of_the_host(put, name, shape, seed, rule, equal_nan, placed):
    sides = drawn_pair(name, shape, seed)
    moved = [put(side) for side in sides]
    if placed == "transposed":
        moved[0] = put(sides[0].T).permute(*reversed(range(len(shape))))
    elif placed != "both":
        moved[placed == "actual"] = sides[placed == "actual"]
    assert_same_comparison(sides, moved, rule, equal_nan)
    assert_same_summary(sides[0], moved[0])


@pytest.mark.parametrize(
    "pair", ["float32 float64", "bfloat16 float32", "int64 float32", "uint8 int8"]
)
def test_sides_of_two_dtypes(put, pair):
    for seed in range(12):
        sides = [drawn_pair(name, (9, 11), seed)[nth] for nth, name in enumerate(pair.split())]
        assert_same_comparison(sides, list(map(put, sides)), RULES[seed % len(RULES)], True)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float64", "int64", "float8_e4m3fn"])
def test_jax_takes_the_same_path(monkeypatch, tiny_blocks, name):
    monkeypatch.setattr("tensorprint.sources.adapters.jax._on_host", lambda array: False)
    for seed in range(16):
        sides = drawn_pair(name, (8, 8), seed)
        moved = list(map(on_jax, sides))
        assert prepare(*moved, CompareOptions()).actual.on_device()
        assert_same_comparison(sides, moved, RULES[seed % len(RULES)], True)
        assert_same_summary(sides[0], moved[0])


def test_a_total_that_cancels_is_exact(put):
    values = np.float32([1e15, 3.0, -1e15, 1e-3] * 50)
    assert tp.summarize(put(values)).mean == pytest.approx(as_floats(values)[1::2].sum() / 200)


def test_show_notes_the_same(put):
    values = np.tril(np.arange(1, 1601, dtype=np.float32).reshape(40, 40))
    values[17, 3:9] = np.nan
    texts = [io.StringIO(), io.StringIO()]
    for tensor, text in zip((values, put(values)), texts, strict=True):
        tp.show("x", tensor, file=text)
    here, there = (text.getvalue().split("\n")[1:] for text in texts)
    assert there == here
    assert "  lower triangular" in there


def crossing(work, *tensors):
    with pretend_gpu.traffic() as seen:
        result = work(*tensors)
    assert seen["peak_bytes"] < 256e6
    return result, seen["host_bytes"], seen["host_waits"]


def with_a_tail_of_zeros(values):
    return torch.where(torch.arange(values.shape[1]) < values.shape[1] - 4, values, 0)


@pytest.mark.parametrize("rows", [2048, 20480])
def test_what_crosses_does_not_grow_with_the_tensor(rows):
    values = torch.randn(rows, 2048, generator=torch.Generator().manual_seed(0))
    expected, near = values.to(pretend_gpu.DEVICE), (values * (1 + 2e-7)).to(pretend_gpu.DEVICE)
    wrong = with_a_tail_of_zeros(values).to(pretend_gpu.DEVICE)
    calls = [
        (tp.format_tensor, [near], 1e3, 1),
        (lambda x: tp.show(x, file=io.StringIO(), color=True), [wrong], 1e6, 10),
        (tp.assert_close, [near, expected], 64e3, 4),
        (tp.assert_close, [near, values], 64e3, 4),
        *[(tp.compare, [near, expected], 1e6, 10)] * (rows == 2048),
        (tp.compare, [wrong, expected], 4e6, 60),
    ]
    for work, tensors, most_bytes, most_waits in calls:
        result, size, waits = crossing(work, *tensors)
        assert size < most_bytes
        assert waits <= most_waits
    assert (result.mismatches, result.findings[0].kind) == (4 * rows, "unwritten")


BUGS = {
    "scale": lambda x: x * 2,
    "transpose": lambda x: x.T.contiguous(),
    "roll": lambda x: x.roll(3, 1),
    "two rows swapped": lambda x: x[[900, *range(1, 900), 0, *range(901, len(x))]],
    "shuffle": lambda x: x.flatten()[torch.randperm(x.numel())].view_as(x),
    "swizzle": lambda x: x.view(8, 4, 32, 256, 4).permute(0, 3, 2, 1, 4).reshape(x.shape),
    "rounding": lambda x: x.bfloat16().float(),
    "noise": lambda x: x + 1e-4 * torch.randn_like(x),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_cause_is_the_same_and_within_the_budget(bug):
    torch.manual_seed(0)
    expected = torch.randn(1024, 1024)
    actual = BUGS[bug](expected)
    there, size, waits = crossing(
        tp.compare, *(x.to(pretend_gpu.DEVICE) for x in (actual, expected))
    )
    here = tp.compare(actual, expected)
    assert here.findings
    assert [each.kind for each in there.findings] == [each.kind for each in here.findings]
    assert size < 4e6
    assert waits <= 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_picture_is_chosen_on_the_device(dtype):
    values = (torch.randn(1000, 1030, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)
    if dtype.is_floating_point:
        values[5, 7], values[900, 3] = torch.nan, -torch.inf
    moved = as_source(values.to(pretend_gpu.DEVICE))
    with np.errstate(all="ignore"):
        here = downsample([as_source(values)], (64, 64))
        with pretend_gpu.traffic() as seen:
            there = downsample([moved], (64, 64))
    assert there.positions.tolist() == here.positions.tolist()
    assert seen["host_bytes"] < 50_000


def test_a_device_that_is_not_listed_is_not_trusted(monkeypatch):
    monkeypatch.undo()
    device = as_source(torch.ones(3).to(pretend_gpu.DEVICE)).on_device()
    assert not device.has_float64
    assert not device.keeps_subnormals


def test_a_shuffle_across_blocks_is_named_without_float64(monkeypatch):
    monkeypatch.setattr("tensorprint.sources.adapters.torch._IEEE_DEVICES", set())
    monkeypatch.setattr("tensorprint.sources.devices.BLOCK_SIZE", 2**17)
    for seed in range(2):
        torch.manual_seed(seed)
        expected = torch.randn(1024, 1024)
        sides = (x.to(pretend_gpu.DEVICE) for x in (BUGS["shuffle"](expected), expected))
        assert [each.kind for each in tp.compare(*sides).findings] == ["reordered"]


def test_nothing_is_launched_or_copied_during_a_capture(monkeypatch):
    tensor = torch.ones(128, 128).to(pretend_gpu.DEVICE)
    kept = tp.dequantize(tensor, np.float32(2))
    monkeypatch.setattr(torch.pretend, "is_current_stream_capturing", lambda: True, raising=False)
    with pretend_gpu.traffic() as seen:
        tp.show(tensor, file=(shown := io.StringIO()))
        for text in (shown.getvalue(), tp.format_tensor(tensor), tp.format_summary(tensor)):
            assert "graph is being captured" in text
        for each in (tensor, kept):
            with pytest.raises(tp.TensorPrintError, match="graph is being captured"):
                tp.assert_close(each, np.ones((128, 128), np.float32))
    assert seen["launches"] == seen["host_waits"] == 0


@needs_gpu
def test_a_cuda_graph_survives_a_print():
    tensor, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = tensor * 2
        assert "CUDA graph is being captured" in tp.format_tensor(doubled)
    graph.replay()
    tp.assert_equal(doubled, np.full(4, 2, np.float32))
