"""Only memory that holds a tensor's values is shown as them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_reads_like, cells
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import tensorprint as tp

pytestmark = [
    pytest.mark.framework,
    pytest.mark.filterwarnings("ignore::UserWarning:(?!tensorprint)"),
]


def assert_refused(tensor, why):
    assert why in tp.format_tensor(tensor)
    with pytest.raises(tp.TensorPrintError, match=why):
        tp.compare(tensor, tensor)


class Doubled(torch.Tensor):
    """A wrapper: it reports a storage, and has none."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)
        made.half_of_it = half
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda x: x.half_of_it * 2, args), **(kwargs or {}))


class Mute(Doubled):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return args[0]


class Stubborn(Doubled):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def test_a_zero_gradient_is_zeros():
    x = torch.randn(1000, requires_grad=True)
    (gradient,) = torch.autograd.grad(torch.sgn(x).sum(), x)
    assert gradient._is_zerotensor()
    np.full(1000, 7, "f4")  # What freed memory then holds.
    assert_reads_like(gradient, np.zeros(1000, "f4"))
    assert "0.000" in tp.format_tensor(torch._efficientzerotensor((10**6, 10**6)))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)])
def test_a_wrapper_gives_what_torch_gives(name, shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape) + 1
    wrapper = Doubled(torch.tensor(values).to(getattr(torch, name)))
    wanted = np.asarray(2 * values).astype(getattr(ml_dtypes, name, name))
    assert_reads_like(wrapper, wanted)
    with torch._subclasses.FakeTensorMode():
        tp.assert_equal(wrapper, wanted)


def test_a_wrapper_that_gives_no_values_is_refused():
    assert_refused(Mute(torch.ones(3)), "Mute cannot be copied")
    assert_refused(Stubborn(torch.ones(3)), "Stubborn cannot be copied")
    assert_refused(TwoTensor(torch.ones(3), torch.zeros(3)), "TwoTensor wraps several")


def test_a_subclass_over_real_memory():
    class Tagged(torch.Tensor):
        pass

    class Negated(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            with torch._C._DisableTorchDispatch():
                args = tree_map_only(cls, torch.neg, args)
            return function(*args, **(kwargs or {}))

    class Packed(torch.Tensor):
        shape = torch.Size([4])

    values = torch.tensor([1, 2])
    assert cells(values.as_subclass(Tagged)) == ["1", "2"]
    assert cells(torch.Tensor._make_subclass(Negated, values)) == ["-1", "-2"]
    assert_refused(values.as_subclass(Packed), "Packed stores something other")


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.functionalize,
        lambda f: torch.func.functionalize(f, remove="mutations_and_views"),
        lambda f: lambda x: torch.vmap(torch.func.functionalize(f))(x[None]),
        lambda f: lambda x: torch.func.functionalize(torch.vmap(f))(x[None]),
        lambda f: torch.func.grad(torch.func.functionalize(f)),
        lambda f: torch.func.functionalize(torch.func.grad(f)),
        lambda f: lambda x: torch._from_functional_tensor(f(torch._to_functional_tensor(x))),
    ],
)
def test_a_functional_view_shows_writes_to_its_base(transform):
    seen = []

    def function(x, look=True):
        base = x.clone()
        view = base[:2]
        base.add_(10)
        if look:
            seen.extend(cells(view))
        return (view * view).sum()

    result = transform(function)(torch.arange(4.0))
    assert seen == ["10.000", "11.000"]
    assert torch.equal(result, transform(lambda x: function(x, False))(torch.arange(4.0)))


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[62:], lambda t: t[::63], lambda t: t.view(8, 8).T]
)
def test_a_storage_that_is_one_byte_short_is_refused(view):
    tensor = view(torch.ones(64))
    assert tp.summarize(tensor).min == 1
    tensor.untyped_storage().resize_(255)
    assert_refused(tensor, "its storage has 255 bytes, and its shape needs 256")


def test_a_short_storage_inside_another_tensor_is_refused():
    values = torch.ones(8)
    kept = tp.dequantize(values, np.float32(2))
    holders = [
        Doubled(values),
        torch.sparse_coo_tensor(torch.arange(8)[None], values),
        torch.sparse_csr_tensor(torch.tensor([0, 8]), torch.arange(8), values),
        torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 8])),
    ]
    values.untyped_storage().resize_(16)
    for tensor in holders:
        assert_refused(tensor, "no values")
    with pytest.raises(tp.TensorPrintError, match="its storage has 16 bytes"):
        np.asarray(kept)


def test_two_values_in_a_byte_are_no_short_storage():
    tensor = torch.quantize_per_tensor(torch.arange(7.0), 1, 0, torch.quint4x2)
    tp.assert_equal(tensor, torch.arange(7.0))


@pytest.mark.parametrize("index", [-1, 4])
def test_a_sparse_index_outside_the_shape_is_refused(index):
    tensor = torch.sparse_coo_tensor([[index]], [1.0], (4,), check_invariants=False)
    assert_refused(tensor, "outside its shape")


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 8), (1, 0)),
        ((1, 8), (1, 0)),
        ((4, 1), (1, 0)),
        ((4, 1), (0, 1)),
        ((2, 3, 4), (2, 0, 1)),
    ],
)
def test_packed_fp4_is_unpacked_along_its_own_axis(rng, shape, axes):
    pairs = rng.integers(0, 256, shape, np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*shape[:-1], -1)
    packed = torch.tensor(pairs).view(torch.float4_e2m1fn_x2)
    assert_reads_like(packed.permute(axes), codes.view(ml_dtypes.float4_e2m1fn).transpose(axes))


def test_packed_fp4_that_has_lost_its_axis_is_refused():
    packed = torch.zeros(2, 3, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert_refused(packed[..., 0], "no axis has stride 1")
