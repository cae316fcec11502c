import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_reads_like, cells

import tensorprint as tp
from tensorprint.sources.adapters.torch import DeviceTensor

pytestmark = [
    pytest.mark.framework,
    pytest.mark.filterwarnings("ignore::UserWarning:(?!tensorprint)"),
]
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]
NUMBERS = (np.arange(3 * 14 * 16) % 4 + 1.0).reshape(3, 14, 16) ** 2
TYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu""".split()  # noqa: SIM905


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TYPES)
def test_every_dtype_as_a_view_and_by_the_device_path(name, device):
    tensor = torch.tensor(NUMBERS).to(getattr(torch, name)).to(device).permute(2, 0, 1)
    wanted = NUMBERS.astype(getattr(ml_dtypes, name, name)).transpose(2, 0, 1)
    assert_reads_like(tensor, wanted)
    assert_reads_like(DeviceTensor(tensor), wanted)
    assert_reads_like(DeviceTensor(tensor[0, 0, 0]), wanted[0, 0, 0])
    assert tp.TensorDescriptor.of(tensor).strides == (1, 224, 16)
    assert ("device:    cuda:0" in tp.format_descriptor(tensor)) == (device == "cuda")


def test_shown_cells_cross_to_the_host_in_one_small_copy():
    class Copies(torch.overrides.TorchFunctionMode):
        sizes = ()

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.cpu:
                self.sizes += (args[0].numel(),)
            return function(*args, **(kwargs or {}))

    source = DeviceTensor(torch.ones(1).expand(10**4, 10**4, 10**4))
    with Copies() as copies:
        tp.format_tensor(source, line_width=50)
    assert copies.sizes == (800,)


def test_grad_conj_and_neg():
    z = torch.tensor([[1 + 2j, 3 - 4j]], requires_grad=True)
    assert_reads_like(z.conj(), np.complex64([[1 - 2j, 3 + 4j]]))
    assert_reads_like(z.conj().imag, np.float32([[-2, 4]]))
    assert cells([z[0, 0].real, z[0, 1].real]) == ["1.000", "3.000"]


def test_packed_fp4_and_types_that_are_only_storage(rng):
    packed = rng.integers(0, 256, (12, 9), np.uint8)
    wanted = np.stack([packed & 15, packed >> 4], -1).reshape(12, 18).view(ml_dtypes.float4_e2m1fn)
    assert_reads_like(torch.tensor(packed).view(torch.float4_e2m1fn_x2), wanted)
    for dtype in (torch.uint3, torch.int4, torch.bits8):
        assert cells(torch.tensor([3], dtype=torch.uint8).view(dtype)) == ["3"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse(1),
        lambda t: t.to_sparse_csr(),
        lambda t: t.to_sparse_bsr(2),
    ],
)
def test_sparse(convert, dtype, rng):
    dense = torch.tensor(rng.integers(0, 9, (14, 16)) // 7 * 1.5, dtype=dtype)
    dense[3, 5] = torch.nan
    assert_reads_like(convert(dense), dense.float().numpy())


def test_huge_uncoalesced_sparse():
    tensor = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (10**6, 10**6))
    assert tp.format_tensor(tensor).split("\n")[1].split()[:2] == ["0.000", "3.000"]
    assert (tp.summarize(tensor).max, tp.summarize(tensor).zeros) == (3, 10**12 - 1)
    assert not tensor.is_coalesced()


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8])
def test_quantized(dtype):
    values = torch.tensor(NUMBERS - 4, dtype=torch.float32)
    scales, zero_points = torch.linspace(0.25, 3.5, 14), torch.arange(14)
    for tensor in (
        torch.quantize_per_tensor(values, 0.5, 3, dtype),
        torch.quantize_per_channel(values, scales, zero_points, 1, dtype),
    ):
        assert_reads_like(tensor, tensor.dequantize().numpy())


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_is_padded_with_masked_cells(layout):
    nested = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([3])], layout=layout)
    assert cells(nested) == ["1", "2", "3", "--"]


def test_masked_and_mkldnn():
    assert cells(torch.masked.masked_tensor(torch.tensor([1, 2]), torch.tensor([True, False]))) == [
        "1",
        "--",
    ]
    assert cells(torch.ones(2).to_mkldnn()) == ["1.000", "1.000"]


def test_tensors_without_data_say_why():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2, 3)
    freed = torch.ones(2, 3)
    freed.untyped_storage().resize_(0)
    for tensor, why in [
        (torch.ones(2, 3, device="meta"), "meta tensor"),
        (fake, "fake tensor"),
        (freed, "freed"),
        (torch.nn.LazyLinear(2).weight, "lazy parameter"),
        (torch.ones((1,) * 65), "limit of 64"),
    ]:
        for text in (tp.format_tensor(tensor), tp.format_summary(tensor), repr(tp.view(tensor))):
            assert why in text
            assert "float32" in text
        with pytest.raises(tp.TensorPrintError, match=why):
            tp.summarize(tensor)


def test_inside_transforms():
    seen, outer = [], torch.tensor([7])

    def watched(x):
        seen.extend([cells(x), cells(outer)])
        return x.sum()

    torch.vmap(watched)(torch.tensor([[1], [2]]))
    torch.func.grad(watched)(torch.tensor([3.0]))
    assert seen == [["1", "2"], ["7"], ["3.000"], ["7"]]


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compiler.disable])
def test_inside_compile(capsys, wrap):
    show = wrap(tp.print_tensor)

    @torch.compile(backend="eager")
    def kernel(x):
        show(x + 1)
        return x * 2

    kernel(torch.ones(2))
    assert capsys.readouterr().out == "Tensor: shape = [2]\n  2.000 2.000\n"


def test_a_state_dict():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].bias.data[1] = torch.nan
    assert tp.format_summary(model.state_dict()).endswith("NaN or inf in 0.bias")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TYPES)
def test_a_comparison_by_the_device_path_is_that_of_the_host(name, device):
    expected = torch.tensor(NUMBERS).to(getattr(torch, name))
    actual = torch.tensor(np.roll(NUMBERS, 1, -1)).to(expected.dtype)
    there = [DeviceTensor(side.to(device)) for side in (actual, expected)]
    assert tp.compare(*there) == tp.compare(actual, expected)
    tp.assert_close(there[1], there[1])
    if name != "bool":
        with pytest.raises(tp.MismatchError):
            tp.assert_close(*there)
