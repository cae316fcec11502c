"""Wrong ports whose error a run may not show, or shows only where differences are often harmless."""

import functools

import pytest
import torch

from tensorprint.harness import check_port, compare_traces, record
from tests.port_support import Apply, Net, judged, said

pytestmark = pytest.mark.framework

X = torch.randn(2, 12, 64, generator=torch.Generator().manual_seed(1))
MASK = (torch.arange(12) < torch.tensor([[12], [7]])).long()


def drop_layer(rate, act):
    return Net(lambda net, x: x if torch.rand([]) < rate else net.act(net.body(x)), act=Apply(act))


def test_a_layer_that_is_rarely_skipped_does_not_pass():
    reference = Net(lambda net, x: net.body(x).tanh())
    result = check_port(drop_layer(0.001, torch.tanh), reference, [X])
    assert (result.ok, result.culprit) == (False, None)
    assert "only the port's depend on random numbers" in said(result)
    assert check_port(drop_layer(0.001, torch.tanh), drop_layer(0.001, torch.tanh), [X]).ok


def test_a_draw_that_decides_nothing_neither_fails_a_port_nor_excuses_one():
    assert check_port(drop_layer(0, torch.tanh), Net(lambda net, x: net.body(x).tanh()), [X]).ok
    assert check_port(drop_layer(0, torch.sin), drop_layer(0, torch.tanh), [X]).culprit == "act"


def test_a_layer_that_only_a_high_draw_skips_does_not_pass():
    port = Net(lambda net, x: x if torch.rand([]) > 0.999 else net.body(x))
    assert "depend on random numbers" in said(check_port(port, Net(Net.body), [X]))


def test_a_loop_that_waits_for_an_ordinary_draw_ends():
    def run(net, x):
        while torch.rand([]) < 0.5:
            pass
        return net.body(x)

    assert check_port(Net(run), Net(Net.body), [X]).ok


def test_a_shuffle_that_is_undone_passes():
    def run(net, x):
        order = torch.randperm(12)
        return net.body(x[:, order])[:, order.argsort()]

    assert check_port(Net(run), Net(Net.body), [X]).ok


def attend(net, queries, context, attention_mask):
    scores = net.first(queries) @ context.mT + (attention_mask[:, None] - 1) * 1e9
    return net.second(scores.softmax(-1) @ context)


def zero_padding(function):
    return Net(lambda net, **given: function(net, **given) * given["attention_mask"][..., None])


def test_the_mask_of_a_context_hides_no_error_in_as_many_queries():
    inputs = {"queries": X, "context": X.flip(0), "attention_mask": MASK}
    result = check_port(zero_padding(attend), Net(attend), inputs)
    assert not result.ok and "both fit that mask" in said(result)
    assert check_port(Net(attend), Net(attend), inputs).ok
    packing = Net(lambda net, **given: attend(net, **given)[MASK > 0])
    assert "both fit that mask" in said(check_port(packing, Net(attend), inputs))


@pytest.mark.parametrize("extra", ["position_ids", "token_type_ids", "labels"])
def test_inputs_that_go_with_the_tokens_leave_their_padding_excused(extra):
    ids = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
    extras = {
        "position_ids": torch.arange(12).expand(2, 12),
        "token_type_ids": ids % 2,
        "labels": (ids % 7).masked_fill(MASK == 0, -100),
    }

    def encode(net, input_ids, **_):
        return net.body(torch.eye(64)[input_ids])

    inputs = {"input_ids": ids, "attention_mask": MASK, extra: extras[extra]}
    assert check_port(zero_padding(encode), Net(encode), inputs).ok


def test_a_mask_that_only_the_port_is_given_excuses_nothing():
    port = zero_padding(lambda net, x, **_: net.body(x))
    given = {"x": X, "attention_mask": MASK}
    reference = Net(lambda net, x, *_: net.body(x))
    result = check_port(port, reference, [X], port_inputs=given)
    assert not result.ok and "the reference was given no mask" in said(result)
    for same_padding in (MASK == 0, MASK.sum(1), MASK[:, None, None].expand(2, 1, 12, 12).tril()):
        assert check_port(port, reference, [X, same_padding], port_inputs=given).ok


@pytest.mark.parametrize(
    ("tokens", "ok"), [([11, 6], True), ([11, 11], False), ([11, 7], False), ([6, 6], False)]
)
def test_a_port_may_keep_the_last_token_of_a_padded_batch(tokens, ok):
    port = Net(lambda net, x, **_: net.body(x)[[0, 1], tokens])
    reference = Net(lambda net, x, **_: net.body(x))
    assert check_port(port, reference, {"x": X, "attention_mask": MASK}).ok == ok


def fill_padding(value):
    return Net(lambda net, x, **_: net.body(x).masked_fill(MASK[..., None] == 0, value))


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        (torch.nan, 0, "NaN or inf at padded"),
        (0, -1e4, "fill its padded"),
        (1, 0, "set aside"),
        (-1e4, -1e9, "set aside"),
        (torch.inf, 0, "NaN or inf"),
    ],
)
def test_padded_outputs_may_differ_unless_that_harms_the_other_tokens(ours, theirs, reason):
    result = check_port(fill_padding(ours), fill_padding(theirs), {"x": X, "attention_mask": MASK})
    assert result.ok == (reason == "set aside") and reason in said(result)


def test_nan_at_padded_tokens_is_seen_if_only_float16_makes_it():
    def make():
        def run(net, x, attention_mask):
            overflow = (1 - attention_mask[..., None].to(x.dtype)) * 1e3 * 1e3
            return net.body(x) + (overflow - overflow)

        return Net(run)

    result = check_port(make().half(), make(), {"x": X, "attention_mask": MASK})
    assert not result.ok and "NaN or inf at padded" in said(result)


@pytest.mark.parametrize(("classes", "ok"), [(256, True), (365, False)])
def test_labels_that_pass_through_bfloat16_fail_if_it_rounds_them(classes, ok):
    def make():
        return Net(lambda net, x: (net.body(x), torch.arange(classes).to(x.dtype).long()))

    result = check_port(make().bfloat16(), make(), [X])
    assert result.ok == ok and ("too coarse for them" in said(result)) != ok


def test_a_fault_before_the_noise_of_two_random_models_is_located():
    def make(act):
        return Net(lambda net, x: net.act(net.body(x)) + torch.randn_like(x), act=Apply(act))

    assert check_port(make(torch.sin), make(torch.tanh), [X]).culprit == "act"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("act", "culprit"), [(torch.tanh, None), (torch.sin, "act")])
def test_a_port_may_pack_the_real_tokens(act, culprit, dtype):
    def make(act):
        return Net(lambda net, x, **_: net.second(net.act(net.first(x))), act=Apply(act))

    inputs = {"x": X, "attention_mask": MASK}
    result = check_port(make(act).to(dtype), make(torch.tanh), inputs, port_inputs=[X[MASK > 0]])
    assert (result.ok, result.culprit) == (culprit is None, culprit)


@pytest.mark.parametrize("pack", [lambda x: x.flatten(0, 1)[-19:], lambda x: x[MASK > 0].flip(0)])
def test_a_port_that_packs_the_wrong_tokens_fails(pack):
    port = Net(lambda net, x, **_: net.body(pack(x)))
    reference = Net(lambda net, x, **_: net.body(x))
    assert check_port(port, reference, {"x": X, "attention_mask": MASK}).culprit is not None


def test_a_packed_port_with_a_folded_gain_is_checked_step_by_step():
    gain = torch.linspace(0.7, 1.3, 64)
    reference = Net(
        lambda net, x, **_: net.second(net.act(net.first(x * gain))), act=Apply(torch.tanh)
    )
    for scale, culprit in ((1, None), (1.003, "act")):
        port = Net(
            lambda net, x, **_: net.second(net.act(net.first(x[MASK > 0]))),
            act=Apply(lambda x, scale=scale: scale * x.tanh()),
        )
        port.first.weight.data *= gain
        result = check_port(port.bfloat16(), reference, {"x": X, "attention_mask": MASK})
        assert (result.ok, result.culprit) == (culprit is None, culprit)


def test_a_width_that_equals_the_number_of_real_tokens_is_not_taken_for_them():
    reference = Net(lambda net, x, **_: net.body(x)[:, 0, :19])
    with torch.no_grad(), record(reference) as expected:
        pooled = reference(X, attention_mask=MASK)
    taps = {"first": expected["first"].T, "pooled": pooled.T}
    assert compare_traces(taps, expected).ok


def test_padding_hides_no_rows_of_a_weights_gradient():
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()  # as many tokens as rows
    x = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0))

    def run(scale):
        net = Net(lambda net, x, attention_mask: net.body(x) * attention_mask[..., None])
        net.first.weight.register_hook(lambda g: torch.cat([g[:60], scale * g[60:]]))
        with record(net) as trace:
            net(x, attention_mask=mask).square().sum().backward()
        return trace

    assert compare_traces(run(1), run(1)).ok
    assert compare_traces(run(2), run(1)).culprit == "first"


def test_the_last_channel_of_a_signal_is_not_taken_for_its_last_token():
    def separate(net, x):
        return torch.stack([net.first(x), net.second(x)], 1)

    tokens = torch.arange(128).view(2, 64)
    port = Net(lambda net, ids: separate(net, ids.float().sin())[:, -1])
    reference = Net(lambda net, ids: separate(net, ids.float().sin()))
    assert check_port(port, reference, [tokens]).culprit == ""


def test_outputs_are_paired_by_the_words_that_tell_them_apart():
    def make(*keys):
        return Net(lambda net, x: dict(zip(keys, (net.first(x), net.second(x)), strict=True)))

    reference = make("text_embeds", "image_embeds")
    assert check_port(make("text_features", "image_features"), reference, [X]).ok
    assert not check_port(make("image_features", "text_features"), reference, [X]).ok


def test_an_output_at_another_position_of_a_tuple_fails():
    port, reference = Net(lambda n, x: (n.body(x), None)), Net(lambda n, x: (None, n.body(x)))
    assert not check_port(port, reference, [X]).ok


@pytest.mark.parametrize("offset", [0, 1])
def test_ids_that_are_returned_as_floats_have_to_be_equal_in_16_bits(offset):
    def run(dtype, offset):
        net = Net(lambda net, x: (net.body(x), torch.arange(900.0, 908) + offset)).to(dtype)
        with torch.no_grad(), record(net) as trace:
            net(X.to(dtype))
        return trace

    assert compare_traces(run(torch.bfloat16, offset), run(torch.float32, 0)).ok == (offset == 0)


def test_a_gradient_that_is_zero_but_for_rounding_is_not_blamed():
    # The first layer of this decoder attends to equal values, so its keys have no effect.
    judged(functools.partial(check_port, backward=True), "detr", None).assert_ok()
