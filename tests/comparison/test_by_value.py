"""A map that is found by value is held to the names, and costs the same for each tensor."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp
from tensorprint.comparison.by_value import leading_values

LAYERS, ROLES = 6, ("q", "k", "v", "norm", "other_norm", "q_bias", "k_bias")


def scheme(place, projections, norms, weight="weight"):
    q, k, v = projections.split()
    names = [*(f"{each}.{weight}" for each in (q, k, v, *norms.split())), f"{q}.bias", f"{k}.bias"]
    return lambda n, role: f"{place(n)}.{names[ROLES.index(role)]}"


TORCH = "q_proj k_proj v_proj"
SCHEMES = {
    "hub": scheme("model.layers.{}".format, TORCH, "input_layernorm post_attention_layernorm"),
    "meta": scheme("layers.{}".format, "wq wk wv", "attention_norm ffn_norm"),
    "gguf": scheme("blk.{}".format, "attn_q attn_k attn_v", "attn_norm ffn_norm"),
    "flax": scheme("Block_{}".format, "query key value", "LayerNorm_0 LayerNorm_1", "kernel"),
    "from one": scheme(lambda n: f"block{n + 1}", TORCH, "ln_1 ln_2"),
    "one stage": scheme("stage.0.block.{}".format, TORCH, "norm1 norm2"),
    "two stages": scheme(lambda n: f"s.{n // 3}.b.{n % 3}", TORCH, "norm1 norm2"),
    "every other": scheme(lambda n: f"net.{2 * n}", TORCH, "pre post"),
}
SAME = {(n, role): (n, role) for n in range(LAYERS) for role in ROLES}
FAULTS = {
    "reversed": lambda n, role: (LAYERS - 1 - n, role),
    "rotated": lambda n, role: ((n + 1) % LAYERS, role),
    "two layers swapped": lambda n, role: ({1: 4, 4: 1}.get(n, n), role),
    "halves swapped": lambda n, role: ((n + 3) % LAYERS, role),
    "one role reversed": lambda n, role: (LAYERS - 1 - n if role == "v" else n, role),
    "k and v": lambda n, role: (n, {"k": "v", "v": "k"}.get(role, role)),
    "k and v in one layer": lambda n, role: (n, {"k": "v", "v": "k"}.get(role, role) if n == 2 else role),
    "k and v in most": lambda n, role: (n, {"k": "v", "v": "k"}.get(role, role) if n else role),
    "q, k and v": lambda n, role: (n, {"q": "k", "k": "v", "v": "q"}.get(role, role)),
    "one copied": lambda n, role: (n - (n == 3 and role == "q"), role),
}  # fmt: skip


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def model(naming, source=lambda *key: key, trained=True):
    def weight(n, role):
        if len(role) == 1:
            return normal(8, 8, seed=n * 10 + ROLES.index(role))
        noise = normal(8, seed=n * 10 + ROLES.index(role)) / 20 * trained
        return noise + np.float32("norm" in role)

    return {SCHEMES[naming](*key): weight(*source(*key)) for key in SAME}


def by_value(actual, expected):
    return tp.compare(actual, expected, pair_by="value", diagnose=False)


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize(("ours", "theirs"), list(itertools.permutations(SCHEMES, 2)))
def test_a_correct_conversion_passes(ours, theirs, trained):
    result = by_value(model(ours, trained=trained), model(theirs, trained=trained))
    assert result.ok and "breaks" not in str(result), str(result)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("ours", "theirs"), list(itertools.pairwise([*SCHEMES, "hub"])))
def test_a_map_that_contradicts_the_names_fails(ours, theirs, fault):
    actual, expected = model(ours, FAULTS[fault]), model(theirs)
    assert not by_value(actual, expected).ok and not by_value(expected, actual).ok


def test_the_swapped_tensors_alone_are_blamed():
    result = by_value(model("gguf", FAULTS["k and v"]), model("hub"))
    assert {name for name, leaf in result.leaves.items() if not leaf.ok} == {
        f"blk.{n}.attn_{role}.weight" for n in range(LAYERS) for role in "kv"
    }
    assert "it starts as model.layers.0.v_proj.weight does" in " ".join(str(result).split())


@pytest.mark.parametrize(
    "names",
    [
        ("w1", "w3"),
        ("norm1", "norm2"),
        ("gate", "up"),
        ("a_to_b", "b_to_a"),
        ("attention.output", "output"),
    ],
)
def test_roles_that_are_swapped_in_every_layer_fail(names):
    theirs = {f"h.{n}.{names[k]}": normal(8, 8, seed=2 * n + k) for n in range(3) for k in (0, 1)}
    ours = {
        f"m.h.{n}.{names[k]}": theirs[f"h.{n}.{names[1 - k]}"] for n in range(3) for k in (0, 1)
    }
    assert not by_value(ours, theirs).ok


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("h.{0}.w{2}", "h.{0}.Dense_{1}"),  # w1, w3 and w2 are a gate, an up and a down.
        ("experts.{1}.layers.{0}", "layers.{0}.experts.{1}"),
        ("norm{1}.{0}", "layers.{0}.ln_{1}"),
    ],
)
def test_numbers_that_count_otherwise_pass(ours, theirs):
    actual, expected = (
        {
            name.format(n, k, (1, 3, 2)[k]): normal(8, 8, seed=3 * n + k)
            for n in range(4)
            for k in range(3)
        }
        for name in (ours, theirs)
    )
    assert by_value(actual, expected).ok and by_value(expected, actual).ok


@pytest.mark.parametrize("order", ["".join(each) for each in itertools.permutations("qkv")])
def test_the_parts_of_a_fused_weight_lie_as_its_name_says(order):
    theirs = {
        f"h.{n}.{p}_proj": normal(8 + 8 * (p == "q"), 32, seed=ord(p) * 9 + n)
        for n in range(3)
        for p in "qkv"
    }
    ours = {
        f"b.{n}.qkv": np.concatenate([theirs[f"h.{n}.{p}_proj"] for p in order]) for n in range(3)
    }
    assert by_value(ours, theirs).ok == by_value(theirs, ours).ok == (order == "qkv")


def test_layers_in_reverse_fail_where_each_has_a_copy():
    theirs = {f"{top}.0.{n}.w": normal(8, 8, seed=n) for top in ("model", "ema") for n in range(4)}
    ours = {
        f"a.{top}.0.{3 - n}.w": normal(8, 8, seed=n) for top in ("model", "ema") for n in range(4)
    }
    assert not by_value(ours, theirs).ok


def test_roles_that_are_swapped_between_sublayers_fail():
    places = ("b.{}.layer.0.SelfAttention.k", "b.{}.layer.1.CrossAttention.q")
    theirs = {places[k].format(n): normal(8, 8, seed=2 * n + k) for n in range(3) for k in (0, 1)}
    ours = {
        "m." + places[k].format(n + 1): theirs[places[1 - k].format(n)]
        for n in range(3)
        for k in (0, 1)
    }
    assert not by_value(ours, theirs).ok


@pytest.mark.parametrize("size", [0, 1])
def test_the_bias_of_a_fused_weight_follows_it(size):
    ours, theirs = {}, {}
    for n, (last, shape) in itertools.product(range(3), (("weight", (32,)), ("bias", ()))):
        for role, rows in {"q": 32, "k": 8, "v": 8, "o": 32}.items():
            values = normal(rows, *shape, seed=ord(role) * 9 + n + 4 * len(shape))
            theirs[f"h.{n}.{role}.{last}"] = values * (1 if shape else size)
        ours[f"b.{n}.c_attn.{last}"] = np.concatenate([theirs[f"h.{n}.{p}.{last}"] for p in "qkv"])
        ours[f"b.{n}.c_proj.{last}"] = theirs[f"h.{n}.o.{last}"]
    assert by_value(ours, theirs).ok and by_value(theirs, ours).ok
    ours["b.1.c_attn.bias"][40] += 1
    assert not by_value(ours, theirs).ok and not by_value(theirs, ours).ok


def test_one_block_that_is_transposed_fails_in_a_stage():
    actual = model("one stage")
    actual["stage.0.block.2.v_proj.weight"] = actual["stage.0.block.2.v_proj.weight"].T
    assert not by_value(actual, model("two stages")).ok


@pytest.mark.parametrize("are_equal", [True, False])
def test_the_heads_that_are_weighed_grow_as_the_tensors_do(monkeypatch, are_equal):
    def weighed(count):
        theirs = {f"a.{n}.w": normal(8, 6, seed=0 if are_equal else n) for n in range(count)}
        ours = {f"b.{n}.w": w.T.astype(ml_dtypes.bfloat16) for n, w in enumerate(theirs.values())}
        counts.clear()
        assert by_value(ours, theirs).ok
        return sum(counts)

    counts, distances = [], leading_values.distances
    monkeypatch.setattr(leading_values, "_MAX_SCANNED", 16)
    monkeypatch.setattr(
        leading_values, "distances", lambda *both: counts.append(len(both[1])) or distances(*both)
    )
    assert weighed(200) < 6 * weighed(50)
