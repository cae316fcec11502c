"""Wrong ports whose error a run may not show, or shows only where differences are often harmless."""

import pytest
import torch

from tensorprint.harness import check_port
from tests.port_support import Apply, Net, said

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


def test_a_port_that_samples_what_the_reference_maximises_does_not_pass():
    def choose(how):
        return Net(lambda net, x: how((1e6 * net.body(x[0])).softmax(-1)))

    port, reference = choose(lambda p: p.multinomial(1)[:, 0]), choose(lambda p: p.argmax(-1))
    assert torch.equal(port(X), reference(X))
    assert "only the port's depend on random numbers" in said(check_port(port, reference, [X]))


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


@pytest.mark.parametrize("extra", ["position_ids", "token_type_ids", "labels"])
def test_inputs_that_go_with_the_tokens_leave_their_padding_excused(extra):
    ids = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
    extras = {
        "position_ids": torch.arange(12).expand(2, 12),
        "token_type_ids": ids % 2,
        "labels": ids.masked_fill(MASK == 0, -100),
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
    for same_padding in (MASK == 0, MASK.sum(1)):
        assert check_port(port, reference, [X, same_padding], port_inputs=given).ok


@pytest.mark.parametrize(
    ("tokens", "ok"), [([11, 6], True), ([11, 11], True), ([11, 7], False), ([6, 6], False)]
)
def test_a_port_may_keep_the_last_token_of_a_padded_batch(tokens, ok):
    port = Net(lambda net, x, **_: net.body(x)[[0, 1], tokens])
    reference = Net(lambda net, x, **_: net.body(x))
    assert check_port(port, reference, {"x": X, "attention_mask": MASK}).ok == ok
