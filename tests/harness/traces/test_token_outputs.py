"""Outputs that hold a value for each token: in padded batches, and over a decoding loop."""

import pytest
import torch
from torch import nn

from tensorprint.harness import check_port, compare_traces, record, tap
from tests.port_support import Net, said

pytestmark = pytest.mark.framework

X = torch.randn(3, 12, 64, generator=torch.Generator().manual_seed(1))
MASK = (torch.arange(12) < torch.tensor([[12], [7], [9]])).long()
FORMS = {
    "scores": lambda y: y[..., 0],
    "labels": lambda y: y.argmax(-1),
    "channels first": lambda y: y.mT,
}


def tagger(form, prepare=lambda x, mask: x):
    return Net(lambda net, x, attention_mask: form(net.body(prepare(x, attention_mask))))


def clear(x, mask):
    return x * mask[..., None]


def pack(x, mask):
    return x[mask > 0]


def judge(port, reference, mask=MASK, **options):
    return check_port(port, reference, {"x": X, "attention_mask": mask}, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_padding_is_set_aside_on_the_last_axis_too(form):
    assert judge(tagger(form, clear), tagger(form)).ok
    assert not judge(tagger(form, lambda x, mask: clear(x, mask.roll(-1) * mask)), tagger(form)).ok


def test_such_an_output_is_not_blamed_in_16_bit_recordings():
    traces = []
    form = FORMS["channels first"]
    for model, x in ((tagger(form, clear).bfloat16(), X.bfloat16()), (tagger(form), X)):
        with record(model) as trace:
            model(x, attention_mask=MASK)
        traces.append(trace)
    compare_traces(*traces).assert_ok()


def test_a_last_axis_that_no_sequence_fills_may_hold_channels():
    def pooled(kept):
        return tagger(lambda y: y[:, 0, :12] * (torch.arange(12) < kept))

    result = judge(pooled(7), pooled(12), MASK[[1, 1, 1]])
    assert not result.ok and "add a sequence that has no padding" in said(result)
    assert judge(pooled(7), pooled(12)).culprit == ""


def test_a_loss_for_each_token_has_to_keep_its_zeros():
    reference = tagger(lambda y: y.logsumexp(-1) * MASK)
    result = judge(tagger(lambda y: y.logsumexp(-1)), reference)
    assert not result.ok and "fill its padded tokens" in said(result)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(FORMS["scores"],) * 2, (FORMS["labels"],) * 2, (lambda y: y, lambda y: y.flatten(0, 1))],
)
def test_a_packed_output_in_any_shape(ours, theirs):
    assert judge(tagger(ours, pack), tagger(theirs)).ok
    assert not judge(tagger(ours, lambda x, mask: pack(x, mask).flip(0)), tagger(theirs)).ok


@pytest.mark.parametrize("share", [1, 0.9])
def test_the_gradients_of_a_packed_port(share):
    port = tagger(lambda y: share * y + (1 - share) * y.detach(), pack)
    assert judge(port, tagger(lambda y: y), backward=True).ok == (share == 1)


def decode(mask=None):
    """Record a prefill and three steps, and return the trace and each call's logits."""
    model = Net(lambda net, x, **_: net.body(x))
    with torch.no_grad(), record(model) as trace:
        logits = [
            model(X[:, start:stop], attention_mask=None if mask is None else mask[:, :stop])
            for start, stop in ((0, 9), (9, 10), (10, 11), (11, 12))
        ]
    return trace, logits


def tapped(tensors):
    with record() as trace:
        for tensor in tensors:
            tap("logits", tensor)
    return trace


@pytest.mark.parametrize("steps", [(0, 1, 2, 3), (0, 1, 1, 3), (0, 2, 1, 3), (0, 2, 3)])
def test_the_taps_of_a_loop_follow_its_calls_one_by_one(steps):
    trace, logits = decode()
    assert compare_traces(tapped(logits[i] for i in steps), trace).ok == (steps == (0, 1, 2, 3))


def test_a_pass_names_a_call_from_before_the_first_tap():
    trace, logits = decode()
    result = compare_traces(tapped(logits[1:]), trace)
    assert result.ok and "has no counterpart" in said(result)


@pytest.mark.parametrize("token", [-1, 0])
def test_either_side_may_tap_only_the_last_token_of_a_prefill(token):
    trace, logits = decode()
    taps = tapped(x[:, token] for x in logits)
    assert compare_traces(taps, trace).ok == compare_traces(trace, taps).ok == (token == -1)


def test_taps_of_a_padded_loop_take_its_masks():
    trace, logits = decode(MASK.flip(1))
    assert compare_traces(tapped(logits), trace).ok and compare_traces(trace, tapped(logits)).ok


def test_a_loop_inside_a_model_against_one_full_pass_gets_no_culprit():
    def loop(net, x):
        return torch.cat([net.table(x[:, i : i + 5]) + (i > 0) for i in range(0, 12, 5)], 1)

    table, ids = nn.Embedding(50, 8), torch.arange(36).view(3, 12)
    reference = Net(lambda net, x: net.table(x), table=table)
    result = check_port(Net(loop, table=table), reference, [ids])
    assert not result.ok and result.culprit != "table"


@pytest.mark.parametrize("token", [-1, 0])
def test_a_prefill_that_is_tapped_under_a_name_of_its_own(token):
    trace, logits = decode()
    taps = {"prefill": logits[0][:, token]} | {f"step{i}": logits[i] for i in (1, 2, 3)}
    assert compare_traces(taps, trace).ok == (token == -1)


@pytest.mark.parametrize(
    ("form", "masked"),
    [
        (FORMS["channels first"], lambda y: y * MASK[:, None]),
        (FORMS["scores"], lambda y: y - 100 * (1 - MASK)),
        (FORMS["labels"], lambda y: y.masked_fill(MASK == 0, 1)),
    ],
)
def test_an_output_has_to_keep_the_references_masking(form, masked):
    assert not judge(tagger(form), tagger(lambda y: masked(form(y)))).ok
    assert judge(tagger(lambda y: masked(form(y))), tagger(form)).ok


def test_the_gradients_of_scores_leave_out_the_padding():
    assert judge(tagger(FORMS["scores"], clear), tagger(FORMS["scores"]), backward=True).ok


def test_a_loop_that_stops_a_step_sooner_gets_no_verdict():
    model = Net(lambda net, x: {"logits": net.body(x)})
    with torch.no_grad(), record(model) as trace:
        logits = [model(X[:, i : i + 1])["logits"] for i in range(4)]
    result = compare_traces(tapped(logits[:3]), trace)
    assert (result.ok, result.culprit) == (False, None)
    assert compare_traces(tapped([*logits[:3], -logits[3]]), trace).culprit == "logits"


@pytest.mark.parametrize("token", [-1, 0])
def test_a_tap_may_hold_all_tokens_where_the_model_returns_the_last(token):
    model = Net(lambda net, x: {"logits": net.body(x[:, token, None])})
    with torch.no_grad(), record(model) as trace:
        model(X)
        model(X[:, 5:6])
    with torch.no_grad():
        taps = tapped([model.body(X), model.body(X[:, 5:6])])
    assert compare_traces(taps, trace).ok == (token == -1)
