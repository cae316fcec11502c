"""Caches and other objects that a port returns under other names, or in another form."""

from types import SimpleNamespace

import pytest
import torch
from torch import distributions, nn

from tensorprint.harness import check_port, compare_traces, record
from tests.port_support import Net, said

pytestmark = pytest.mark.framework

X = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(1))


def returning(make_results):
    """Return a model whose results beside its logits are `make_results(keys, values)`."""
    return Net(lambda net, x: {"logits": net.body(x), **make_results(net.first(x), net.second(x))})


def layers(keys, values):
    return SimpleNamespace(layers=[SimpleNamespace(keys=keys, values=values)])


def with_cache(keys, values):
    return {"past_key_values": layers(keys, values)}


def judge(make_results):
    return check_port(returning(make_results), returning(with_cache), [X])


@pytest.mark.parametrize("name", ["present.0.{}", "{}_cache_0", "new_{}_states_0"])
def test_a_cache_among_the_outputs_is_held_to_its_names(name):
    def flat(keys, values):
        return {name.format("key"): keys, name.format("value"): values}

    assert judge(flat).ok and "not compared" not in said(judge(flat))
    assert judge(lambda keys, values: flat(values, keys)).culprit == ""


@pytest.mark.parametrize("length", [32, 20])
def test_the_caches_of_self_and_cross_attention_are_told_apart(length):
    def both(own, cross):
        cross = cross[:, :length]
        cache = SimpleNamespace(self_cache=layers(own, -own), cross_cache=layers(cross, -cross))
        return {"past_key_values": cache}

    def flat(first, second):
        def make(own, cross):
            return {f"present.0.{first}.key": own, f"present.0.{second}.key": cross[:, :length]}

        return returning(make)

    assert check_port(flat("decoder", "encoder"), returning(both), [X]).ok
    assert not check_port(flat("encoder", "decoder"), returning(both), [X]).ok


def pad(keys):
    return nn.functional.pad(keys, (0, 0, 0, 8))


@pytest.mark.parametrize("form", [lambda x: x.mT, pad])
def test_a_cache_may_be_transposed_or_have_unused_slots(form):
    assert judge(lambda keys, values: {"key_0": form(keys), "value_0": form(values)}).ok
    assert not judge(lambda keys, values: {"key_0": form(values), "value_0": form(keys)}).ok


def test_a_cache_that_has_lost_its_new_token_does_not_pass():
    assert not judge(lambda keys, values: {"key_0": keys[:, :-1]}).ok


def test_keys_and_values_may_be_stacked_in_that_order():
    assert judge(lambda keys, values: {"present_0": torch.stack([keys, values])}).ok
    assert not judge(lambda keys, values: {"present_0": torch.stack([values, keys])}).ok
    assert not judge(lambda keys, values: {"present_0": torch.stack([keys, 1.01 * values])}).ok


def test_an_unnamed_output_in_the_shape_of_the_cache_has_to_hold_it():
    assert judge(lambda keys, values: {"a": keys, "b": values}).ok
    result = check_port(
        returning(lambda keys, values: {"a": keys}),
        returning(lambda keys, values: with_cache(keys.sin(), values)),
        [X],
    )
    assert (result.ok, result.culprit) == (False, None)


@pytest.mark.parametrize(("gain", "ok"), [(1, True), (1.01, False)])
def test_a_cache_in_the_ports_own_format_holds_the_references_values(gain, ok):
    result = judge(lambda *parts: {"memory": SimpleNamespace(m=[gain * x.mT for x in parts])})
    assert (result.ok, result.culprit) == (ok, None)


@pytest.mark.parametrize(("momentum", "ok"), [(0.1, True), (0.9, False)])
def test_the_statistics_of_a_renamed_batch_norm(momentum, ok):
    reference = Net(lambda net, x: net.norm(net.body(x)), norm=nn.BatchNorm1d(32))
    port = Net(lambda net, x: net.bn(net.body(x)), bn=nn.BatchNorm1d(32, momentum=momentum))
    assert check_port(port, reference, [X]).ok == ok


@pytest.mark.parametrize(("gain", "ok"), [(1, True), (1.5, False)])
def test_one_wrong_slot_of_a_cache_fails_in_16_bits(gain, ok):
    def spoilt(keys, values):
        return with_cache(torch.cat([keys[:, :-1], gain * keys[:, -1:]], 1), values)

    traces = []
    for model, x in ((returning(spoilt).bfloat16(), X.bfloat16()), (returning(with_cache), X)):
        with record(model) as trace:
            model(x)
        traces.append(trace)
    assert compare_traces(*traces).ok == ok


def test_a_distribution_has_to_be_of_the_references_class():
    def policy(family):
        return Net(lambda net, x: distributions.Independent(family(net.body(x), 1), 1))

    normal = policy(distributions.Normal)
    assert check_port(policy(distributions.Normal), normal, [X]).ok
    assert "family differs" in said(check_port(policy(distributions.Laplace), normal, [X]))
    assert check_port(Net(lambda net, x: (y := net.body(x), y * 0 + 1)), normal, [X]).ok


def test_the_gradients_of_a_distribution_count():
    def policy(prepare):
        return Net(lambda net, x: (distributions.Normal(prepare(net.first(x)), 1), net.second(x)))

    assert check_port(policy(torch.clone), policy(torch.clone), [X], backward=True).ok
    assert not check_port(policy(torch.detach), policy(torch.clone), [X], backward=True).ok


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[-1:],
        lambda x: x[:, -4:],
        lambda x: x.repeat(1, 2, 1),
        lambda x: x.flip(0),
        lambda x: x.reshape(2, 64, 32),
    ],
)
def test_no_other_part_or_order_of_a_cache_passes(spoil):
    assert not judge(lambda keys, _: {"key_0": spoil(keys)}).ok
    assert not judge(lambda keys, _: {"memory": SimpleNamespace(k=[spoil(keys)])}).ok


def test_a_cache_of_tuples_has_the_references_order():
    assert judge(lambda keys, values: {"past": ((keys, values),)}).ok
    assert not judge(lambda keys, values: {"past": ((values, keys),)}).ok
    assert not judge(lambda keys, values: {"past": ((keys, keys.clone()),)}).ok


def test_a_cache_may_be_narrower_than_its_model():
    assert judge(lambda keys, values: with_cache(keys.half(), values.half())).ok


def test_an_ordinary_output_that_is_called_a_value_keeps_its_shape():
    reference = returning(lambda _, values: {"state_value": values})
    assert not check_port(returning(lambda _, x: {"value_pred": x[:, -1:]}), reference, [X]).ok


@pytest.mark.parametrize("lost", ["text", torch.zeros(0, 4)])
def test_a_missing_output_that_holds_no_numbers(lost):
    result = check_port(returning(with_cache), returning(lambda *_: {"label": lost}), [X])
    assert "lacks the reference's output (root).label" in said(result)


@pytest.mark.parametrize(("tokens", "ok"), [(slice(-32, None), True), (slice(32), False)])
def test_a_port_may_return_only_the_new_tokens_of_a_cache(tokens, ok):
    def extend(keys):
        return torch.cat([-keys[:, :9], keys], 1)

    port = returning(lambda keys, _: {"key_0": extend(keys)[:, tokens]})
    reference = returning(lambda keys, values: with_cache(extend(keys), values))
    assert check_port(port, reference, [X]).ok == ok


def split_heads(x):
    return x.unflatten(-1, (4, 16)).transpose(1, 2)


def with_heads(keys, values):
    return with_cache(split_heads(keys), split_heads(values))


def as_tuples(form, name="past_key_values"):
    return returning(lambda *parts: {name: (form(*map(split_heads, parts)),)})


@pytest.mark.parametrize("name", ["past_key_values", "memory"])
@pytest.mark.parametrize(
    ("form", "ok"),
    [
        (lambda k, v: (pad(k), pad(v)), True),
        (lambda k, v: (k.transpose(1, 2).flatten(2), v.transpose(1, 2).flatten(2)), True),
        (lambda k, v: (k.flatten(0, 1), v.flatten(0, 1)), True),
        (lambda k, v: (k.reshape(2, 32, 64), v.reshape(2, 32, 64)), False),
        (lambda k, v: (v[:, :, -1:], k[:, :, -1:]), False),
        (lambda k, v: (k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)), False),
    ],
)
def test_tuples_in_another_shape_hold_the_references_cache(name, form, ok):
    assert check_port(as_tuples(form, name), returning(with_heads), [X]).ok == ok


@pytest.mark.parametrize("is_swapped", [False, True])
def test_the_reference_may_return_its_cache_as_tuples(is_swapped):
    reference = as_tuples(lambda k, v: (v, k) if is_swapped else (k, v))
    export = returning(
        lambda k, v: {"present.0.key": split_heads(k), "present.0.value": split_heads(v)}
    )
    for port in (returning(with_heads), export):
        assert check_port(port, reference, [X]).ok != is_swapped


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_port_may_count_its_layers_from_1(order):
    def flat(numbers):
        return lambda *parts: {f"key_{n}": parts[i] for i, n in enumerate(numbers)}

    reference = returning(lambda *parts: {"cache": SimpleNamespace(**flat((0, 1))(*parts))})
    assert check_port(returning(flat(order)), reference, [X]).ok == (order == (1, 2))


def test_a_misplaced_output_is_not_said_to_be_0_off():
    port = as_tuples(lambda k, v: (k.transpose(1, 2), v.transpose(1, 2)))
    report = said(check_port(port, as_tuples(lambda k, v: (k, v)), [X]))
    assert "axes in another order" in report and "0 off" not in report


FAMILIES = {
    "Categorical": lambda y, c: distributions.Categorical(logits=c * y),
    "Geometric": lambda y, c: distributions.Geometric(logits=c * y),
    "OneHotCategorical": lambda y, c: distributions.OneHotCategorical((c * y).softmax(-1)),
    "MultivariateNormal": lambda y, c: distributions.MultivariateNormal(y, c * torch.eye(64)),
    "RelaxedBernoulli": lambda y, c: distributions.RelaxedBernoulli(c / 2, logits=y),
    "Multinomial": lambda y, c: distributions.Multinomial(c, logits=y),
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_distribution_is_its_arguments_and_not_what_it_has_cached(family):
    def policy(argument, used=()):
        def run(net, x):
            result = family(net.body(x), argument)
            for name in used:
                getattr(result, name, None)
            return result

        return Net(run)

    assert check_port(policy(1, ["probs", "logits", "precision_matrix"]), policy(1), [X]).ok
    assert not check_port(policy(2), policy(1), [X]).ok


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("backward", [False, True])
def test_a_cache_of_tuples_among_unnamed_outputs(order, backward):
    def model(make_cache):
        return Net(lambda net, x: (y := net.first(x), make_cache(y.sin(), y.cos()), net.second(y)))

    tuples, held = model(lambda *parts: (parts[::order],)), model(layers)
    for sides in ((tuples, held), (held, tuples)):
        assert check_port(*sides, [X], backward=backward).ok == (order == 1)


def test_a_cache_may_not_lack_a_layer():
    reference = returning(lambda x, y: {"cache": SimpleNamespace(key_0=x, key_1=y)})
    assert check_port(returning(lambda *_: {}), reference, [X]).ok
    assert "lacks" in said(check_port(returning(lambda x, _: {"key_0": x}), reference, [X]))


def test_the_step_that_puts_right_outputs_in_a_wrong_order_is_blamed():
    def model(inner, outer):
        pair = Net(lambda net, x: (net.first(x), net.second(x).mean())[::inner])
        return Net(lambda net, x: net.pair(x)[::outer], pair=pair)

    assert check_port(model(1, -1), model(1, 1), [X]).culprit == ""
    assert check_port(model(-1, 1), model(1, 1), [X]).culprit == "pair"
