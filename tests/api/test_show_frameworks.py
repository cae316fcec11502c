"""show under JAX's transformations, and on what torch's autograd knows."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorprint as tp

pytestmark = pytest.mark.framework


def loss(x):
    hidden = 3 * x
    tp.show(hidden)
    return hidden.sum()


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.grad,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda x: jax.vmap(f)(x[None]),
        lambda f: lambda x: jax.lax.scan(lambda carry, row: (carry, f(row)), 0, x[None]),
    ],
)
def test_show_prints_the_values_under_a_transformation(transform, capsys):
    x = jnp.array([1.5, 2.5])
    transform(loss)(x)
    jax.effects_barrier()
    assert capsys.readouterr().out == tp.render("hidden", 3 * x) + "\n"


def test_a_compiled_function_prints_on_every_call_and_keeps_its_results(capsys):
    step = jax.jit(jax.value_and_grad(loss))
    for value in (1.0, 7.0):
        total, gradient = step(jnp.full(2, value))
        assert (total, gradient.tolist()) == (6 * value, [3, 3])
    jax.effects_barrier()
    assert [line for line in capsys.readouterr().out.splitlines() if "all" in line] == [
        "  all 3",
        "  all 21",
    ]


def test_trees_keys_and_plain_values_under_jit(capsys):
    plain = np.arange(3)
    watcher, held = weakref.ref(plain), [plain]

    @jax.jit
    def step(x, key):
        state = {"x": x.astype(jnp.bfloat16), "note": "warm"}
        tp.show(state, "plain", held.pop(), key)

    del plain
    step(jnp.array([1.5, jnp.nan]), jax.random.key(7))
    jax.effects_barrier()
    text = capsys.readouterr().out
    for part in ("state:", "bfloat16", "1.50 nan", "'warm'", "plain: int64[3]", "key: uint32[2]"):
        assert part in text
    assert watcher() is None


def test_a_wrong_window_is_refused_while_tracing():
    with pytest.raises(IndexError, match="out of range"):
        jax.jit(lambda x: tp.show(x, at=9)).trace(jnp.ones(3))


def test_render_has_the_values_that_exist():
    texts = []
    jax.grad(lambda x: texts.append(tp.render(3 * x)) or x.sum())(jnp.array([1.5, 2.5]))
    jax.jit(lambda x: texts.append(tp.render(x)))(jnp.ones(2))
    assert "4.500 7.500" in texts[0] and "no values" in texts[1]


def test_grad_fn_and_grad():
    x = torch.ones(3, requires_grad=True)
    assert "grad_fn=MulBackward0" in tp.render(2 * x) and ".grad" not in tp.render(x)
    x.grad = torch.tensor([2, torch.nan, 4])
    assert ".grad: min 2  max 4" in tp.render(x) and ".grad: nan 1, at [1]" in tp.render(x)
    assert "NaN or inf in x.grad" in tp.render({"x": x})


def test_frozen_weights_are_marked_and_buffers_are_not():
    module = torch.nn.BatchNorm1d(9)
    module.weight.requires_grad_(False)
    *rows, totals = tp.render(module).splitlines()[2:]
    assert [row.split()[0] for row in rows if "frozen" in row] == ["weight"]
    assert "1 frozen" in totals and "frozen Parameter" in tp.render(module.weight)


def test_the_fields_of_a_torch_result_have_their_names():
    rows = tp.render(torch.ones(9, 4).max(1)).splitlines()[2:4]
    assert [row.split()[0] for row in rows] == ["values", "indices"]
