"""What `compare_traces` makes of two models' inputs, outputs and gradients."""

import copy
import io
import os
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from port_support import Apply, Net, said
from torch import nn
from torch.nn import functional as F

import tensorprint as tp
from benchmarks import llama_port
from tensorprint.harness import compare_traces, record, tap

pytestmark = pytest.mark.framework

IDS = torch.arange(13)[None] * 3


def network(ending=None, activation=F.silu):
    torch.manual_seed(0)
    layers = [nn.Embedding(50, 64), nn.Linear(64, 96), Apply(activation), nn.Linear(96, 128)]
    return nn.Sequential(*layers, *([Apply(ending)] if ending else []))


def traced(model, run=lambda model: model(IDS)):
    with record(model) as trace:
        run(model)
    return trace


def judged(port, reference, *run):
    result = compare_traces(traced(port, *run), traced(reference, *run))
    return result, said(result)


def shown(trace):
    tp.show(trace, file=(file := io.StringIO()))
    return " ".join(file.getvalue().split())


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (lambda y: y.mT.reshape(y.shape), None, "goes wrong in module 4"),
        (lambda y: y.mT, None, "axes in another order"),
        (lambda y: y[:, :1], None, "the slice (root)[:, 0:1]"),
        (lambda y: y.flatten(), None, "has the shape [1664]"),
        (lambda y: torch.cat([y, y.sin()], -1), None, "has the shape [1, 13, 256]"),
        (lambda y: y / 0.7, None, "43% off"),
        (lambda y: y.index_fill(-1, torch.tensor(3), torch.nan), None, "has NaN"),
        (lambda y: (y,), lambda y: (y, y.tanh()), "lacks the reference's output (root)[1]"),
        (lambda y: (y, y.sin()), lambda y: (y,), "nothing that the reference has"),
        (lambda y: (y.tanh(), y), lambda y: (y, y.tanh()), "holds the reference's"),
        (
            lambda y: {"a": y.exp(), "b": y},
            lambda y: {"a": y, "b": y.exp()},
            "in place of (root).a",
        ),
        (lambda y: (y, y.argmin(-1)), lambda y: (y, y.argmax(-1)), "goes wrong"),
        (lambda y: (y, 2.0), lambda y: (y, 3.0), "goes wrong"),
        (lambda y: (y, "cat"), lambda y: (y, "dog"), "output (root)[1] differs"),
        (lambda y: (y.argmax(-1) + 2**25).float(), lambda y: y.argmax(-1) + 2**25, "goes wrong"),
        (
            lambda y: y[0, 0] - 2e5 * y[0, 0].eq(y[0, 0, 0]),
            lambda y: y[0, 0] - 1e5 * y[0, 0].eq(y[0, 0, 0]),
            "goes wrong",
        ),
        # Neither the last sample of a batch, nor the last row of an image, is a last token.
        (lambda y: y.view(2, -1)[-1], lambda y: y.view(2, -1), "has the shape [832]"),
        (lambda y: y.view(1, 13, 8, 16)[:, :, -1], lambda y: y.view(1, 13, 8, 16), "nor the last"),
        (lambda y: None, None, "returns no tensor"),
        (lambda y: y * torch.nan, lambda y: -y * torch.nan, "all NaN"),
    ],
)
def test_outputs_are_compared_as_they_lie(ours, theirs, words):
    result, report = judged(network(ours), network(theirs))
    assert not result.ok and result.sensitivity is None and words in report


def test_outputs_that_may_differ_in_form():
    for ours in (lambda y: y[0], lambda y: y[:, -1], lambda y: {"logits": y}):
        assert judged(network(ours), network())[0].ok
    assert judged(network(lambda y: {"b": -y, "a": y}), network(lambda y: {"a": y, "b": -y}))[0].ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y,
        lambda y: y.softmax(-1),
        lambda y: y.masked_fill(torch.arange(128) >= 124, -1e4),
        lambda y: y.masked_fill(torch.arange(128) >= 8, -1e4),
        lambda y: y + 500 * (torch.arange(128) == 5),
    ],
)
def test_twice_the_sensitivity_never_passes_beside_any_large_value(ending, dtype):
    passed, report = judged(network(ending).to(dtype), network(ending))
    assert passed.ok and "would have failed" in report and passed.sensitivity < 0.1
    signs = torch.randint(2, (13, 128)) * 2 - 1
    for direction in (1, -1, signs):

        def spoilt(y, direction=direction):
            right = ending(y)
            return torch.where(
                right.abs() < 100, right * (1 + 2 * passed.sensitivity * direction), right
            ).to(dtype)

        assert not judged(network(spoilt).to(dtype), network(ending))[0].ok


def test_the_last_token_of_an_unbatched_output_and_very_low_values_pass():
    assert judged(network(lambda y: y[0, -1]), network(lambda y: y[0]))[0].ok
    assert judged(*(network(lambda y: (y.sum(-1) - 2e5, "cat", 0.0)) for _ in range(2)))[0].ok


def test_a_single_fill_may_be_any_very_low_number():
    def masking(fill):
        return network(lambda y: y[:, 0].index_fill(-1, torch.tensor(3), fill))

    assert judged(masking(-1e9), masking(-torch.inf))[0].ok


def test_boxes_do_not_hide_the_scores_beside_them():
    def detector(squash):
        return network(lambda y: torch.cat([y[..., :4] * 100 + 300, squash(y[..., 4:8])], -1))

    def run(model):
        return model(torch.arange(40)[None])

    assert judged(detector(torch.sigmoid).bfloat16(), detector(torch.sigmoid), run)[0].ok
    result, report = judged(detector(lambda y: y).bfloat16(), detector(torch.sigmoid), run)
    assert not result.ok and "so much smaller than the others" in report


def test_taps_are_held_to_their_names():
    x, q, k = np.random.default_rng(0).standard_normal((3, 16, 64))
    expected = {"x": x, "q": q, "k": k, "out": x * q}
    result = compare_traces(expected | {"q": k, "k": q}, expected)
    assert result.culprit == "q" and "% off the reference's q" in said(result)
    for name, values in (("q", q[:7] * 3), ("out", x[:0])):
        result = compare_traces(expected | {name: values}, expected)
        assert not result.ok and f"the port's {name} has another size" in said(result)
    renamed = compare_traces({"a": x, "b": q + 1, "c": k, "d": x * q}, expected)
    assert not renamed.ok and "b and the reference's q have the same size" in said(renamed)
    renamed = compare_traces({"a": x, "b": q[:7] + 1, "c": k, "d": x * q}, expected)
    assert renamed.ok and "Nothing in the reference matches b" in said(renamed)


def test_a_tap_that_repeats_a_modules_output_or_is_scrambled():
    def tapping(finish):
        return traced(network(), lambda model: tap("probabilities", finish(model(IDS))))

    expected = tapping(lambda y: y.softmax(-1))
    assert compare_traces(tapping(lambda y: y), expected).culprit == "probabilities"
    logits, last = np.random.default_rng(0).standard_normal((2, 16, 64))
    dumps = {"logits": logits, "norm": last}
    assert compare_traces(dumps | {"logits": logits.T.reshape(16, 64)}, dumps).culprit == "logits"


def test_a_name_that_is_tapped_less_often_binds_nothing():
    x, first, second, y = np.random.default_rng(0).standard_normal((4, 16, 64))

    def tapping(*layers):
        with record() as trace:
            tap("x", x), [tap("h", layer) for layer in layers], tap("y", y), tap("z", -y)
        return trace

    assert compare_traces(tapping(second), tapping(first, second)).ok
    assert compare_traces(tapping(second, first), tapping(first, second)).culprit == "h"


def test_outputs_are_paired_by_the_words_of_their_keys():
    reference = network(lambda y: {"start_logits": y, "end_logits": -y})
    assert judged(network(lambda y: {"end": -y, "start": y}), reference)[0].ok
    assert not judged(network(lambda y: {"end": y, "start": -y}), reference)[0].ok


def test_a_returned_cache_is_recorded_and_saved(tmp_path):
    def ending(sign):
        return lambda y: (y, types.SimpleNamespace(keys=sign * y.sin()))

    traced(network(ending(1))).save(path := tmp_path / "reference.npz")
    assert compare_traces(traced(network(ending(1))), path).ok
    assert "(root)[1].keys differs" in said(compare_traces(traced(network(ending(-1))), path))


def test_a_model_that_only_one_run_holds():
    image, text = network(torch.tanh), network(torch.sin)
    with record(image, text) as expected:
        image(IDS + 1), text(IDS)
    result = compare_traces(traced(text), expected)
    assert not result.ok and "different numbers of models" in said(result)


def test_a_pass_says_what_it_left_out(tmp_path):
    with record(model := network(), only="[01]") as partial:
        model(IDS)
    partial.save(path := tmp_path / "partial.npz")
    assert "outputs were not recorded" in said(compare_traces(path, str(path)))
    assert "also returns (root)[1]" in judged(network(lambda y: (y, y)), network())[1]


def test_a_mask_of_the_port_hides_none_of_the_references_tokens():
    def run(length):
        def forward(net, ids, attention_mask):
            return net.steps(ids) * attention_mask[..., None]

        mask = (torch.arange(13) < length).long()[None]
        return traced(Net(forward, steps=network()), lambda model: model(IDS, attention_mask=mask))

    assert compare_traces(run(11), run(11)).ok
    assert not compare_traces(run(6), run(11)).ok


def test_one_wrong_channel_and_a_scale_show_in_bfloat16():
    port = network()
    port[3].weight.data[5] *= 1.3
    assert judged(port.bfloat16(), network())[0].culprit == "3"
    reference = llama_port.tiny_reference()
    port = copy.deepcopy(reference).bfloat16()
    port.model.layers[3].mlp.act_fn = Apply(lambda x: F.silu(x) * 1.08)
    assert judged(port, reference)[0].culprit == "model.layers.3.mlp.act_fn"


def test_a_table_of_bfloat16_values_does_not_make_the_run_bfloat16():
    port = network(activation=lambda x: F.silu(x) * 1.02)
    port[0].weight.data = port[0].weight.data.bfloat16().float()
    assert judged(port, network())[0].culprit == "2"


def test_weights_that_both_sides_share_add_no_noise():
    def quantised(model):
        for weight in (model[1].weight.data, model[3].weight.data):
            step = weight.abs().amax(1, keepdim=True) / 7
            weight.copy_((weight / step).round() * step)
        return model

    assert judged(quantised(network(activation=F.gelu)), quantised(network()))[0].culprit == "2"


def test_packed_weights_have_the_noise_of_their_own_bits():
    class Packed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.step, self.bias = layer.weight.detach().abs().max() / 7, layer.bias
            codes = (layer.weight / self.step + 8).round().byte()
            self.codes = nn.Buffer(codes[:, ::2] | codes[:, 1::2] << 4)

        def forward(self, x):
            codes = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
            return F.linear(x, (codes - 8.0) * self.step, self.bias)

    port = network()
    port[1] = Packed(port[1])
    assert judged(port, network())[0].culprit is None


def gpt(**options):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 100,
        "n_embd": 32,
        "n_layer": 3,
        "n_head": 4,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **options)).eval()


def test_other_inputs_blame_no_step():
    def decode(shift):
        def run(model):
            cache = model(IDS[:, :6]).past_key_values
            for n in range(6, 9):
                model(
                    IDS[:, n : n + 1],
                    past_key_values=cache,
                    position_ids=torch.tensor([[n + shift]]),
                )

        return traced(gpt(), run)

    for actual, expected, words in (
        (traced(gpt(), lambda model: model(IDS + 1)), traced(gpt()), "different inputs"),
        (decode(1), decode(0), "different inputs: the port's (root)#2:position_ids"),
        (decode(0), traced(gpt()), "called 4 times"),
    ):
        result = compare_traces(actual, expected)
        assert (result.ok, result.culprit) == (False, None) and words in " ".join(
            str(result).split()
        )
    assert compare_traces(decode(0), decode(0)).ok


def generated(model, **options):
    prompt = {"input_ids": IDS.repeat(2, 1) + 1, "max_new_tokens": 8, "do_sample": False}
    return traced(model, lambda model: model.generate(**prompt, **options))


def test_a_bug_is_named_although_it_changes_the_generated_tokens():
    port = gpt(initializer_range=0.3)
    port.transformer.h[1].mlp.act = nn.Tanh()
    actual, expected = generated(port), generated(gpt(initializer_range=0.3))
    assert not np.array_equal(actual["(root)#8:input_ids"], expected["(root)#8:input_ids"])
    assert compare_traces(actual, expected).culprit == "transformer.h.1.mlp.act"


def test_each_call_has_its_own_padding():
    def run(model):
        for padded in (slice(3), slice(9, None)):
            mask = torch.ones_like(IDS)
            mask[:, padded] = 0
            model(IDS, attention_mask=mask)

    class Masked(nn.Module):
        def __init__(self, is_spoilt):
            super().__init__()
            self.body, self.is_spoilt = network(), is_spoilt

        def forward(self, ids, attention_mask):
            return self.body(ids) + self.is_spoilt(attention_mask)[..., None]

    reference = Masked(torch.zeros_like)
    result, report = judged(Masked(lambda mask: 1 - mask), reference, run)
    assert result.ok and "differs from the reference's at padded tokens" in report
    assert not judged(Masked(lambda mask: (torch.arange(13) < 3) * mask), reference, run)[0].ok


def test_a_mask_in_which_true_marks_the_padding_hides_nothing():
    def run(model):
        model(IDS.repeat(2, 1), attention_mask=torch.arange(13) >= torch.tensor([[13], [9]]))

    def build(kept):
        def forward(net, ids, attention_mask):
            return net.steps(ids) * kept(attention_mask)[..., None]

        return Net(forward, steps=network())

    assert not judged(build(lambda mask: mask), build(torch.ones_like), run)[0].ok


def test_generating_with_and_without_a_cache_gets_no_culprit():
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    assert compare_traces(generated(model, use_cache=False), generated(model)).culprit is None


def test_padding_is_set_aside():
    def run(model):
        model(IDS.repeat(2, 1), attention_mask=torch.tensor([[1] * 13, [0] * 4 + [1] * 9]))

    result, report = judged(gpt(attn_implementation="sdpa"), gpt(attn_implementation="eager"), run)
    assert result.ok and "attention_mask" in report
    assert not judged(gpt(layer_norm_epsilon=1e-6), gpt(), run)[0].ok


def train(model):
    model(IDS).square().sum().backward()


def test_a_wrong_gradient_is_located_also_in_saved_traces(tmp_path):
    assert "gradients agree" in judged(network(), network(), train)[1]
    actual = traced(network(activation=lambda x: x * x.sigmoid().detach()), train)
    assert {"grad of 2", "grad of 2:in0", "grad of 1.weight"} <= set(actual)
    actual.save(tmp_path / "port.npz")
    for side in (actual, tp.load(tmp_path / "port.npz")):
        assert compare_traces(side, traced(network(), train)).culprit == "2"
    assert "Only one run has gradients" in str(compare_traces(actual, traced(network())))


def test_recording_changes_no_gradient_and_skips_recomputation():
    def step(model):
        model.train()(IDS, labels=IDS).loss.backward()

    plain, recorded, checkpointed = (
        gpt(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0) for _ in range(3)
    )
    checkpointed.gradient_checkpointing_enable()
    step(plain)
    assert judged(checkpointed, recorded, step)[0].ok
    tp.assert_close([x.grad for x in recorded.parameters()], [x.grad for x in plain.parameters()])


def test_show_names_where_nan_is_born():
    model = network(activation=lambda x: torch.where(x > 0, x.sqrt(), 0))
    assert "arises in 2 (Apply), in the backward pass" in shown(traced(model, train))
    model[3].weight.data[3, 4] = torch.nan
    assert "whose weight 3.weight already holds it" in shown(traced(model))


def test_a_compiled_model_is_recorded_and_then_left_alone():
    compiled = torch.compile(network(), backend="eager")
    compiled(IDS)
    trace = traced(compiled)
    count = len(trace)
    compiled(IDS)
    assert "_orig_mod.2" in trace and len(trace) == count


def test_a_tensor_with_no_values_is_refused():
    with pytest.raises(tp.TensorPrintError, match="record cannot keep 0, which has no values"):
        traced(nn.Sequential(Apply(lambda x: x.to("meta"))))


def test_names_hold_for_dumps():
    theirs = {f"l{n}": np.random.default_rng(n).normal(size=(16, 64)) for n in range(8)}
    for first, second in (("l6", "l7"), ("l2", "l3")):
        assert (
            compare_traces(theirs | {first: theirs[second], second: theirs[first]}, theirs).culprit
            == first
        )
    assert not compare_traces(theirs | {"l7": theirs["l7"].T}, theirs).ok


def test_an_idle_tap_is_free():
    assert tap("a", mixed := {0: np.ones(2), "b": np.ones(2)}) is mixed
    compiled = torch.compile(lambda x: tap("a", 2 * x) + 1, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == 3


def test_taps_on_sharded_jax_arrays():
    code = """if True:
        import jax, numpy as np
        from tensorprint.harness import record, tap
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        x = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
        with record() as trace:
            grad = jax.jit(jax.grad(lambda v: tap("c", tap("b", tap("a", 2 * v) + 1) ** 2).sum()))(x)
        assert grad[1] == 12
        assert list(trace) == ["a", "b", "c"] and trace["b"].tolist() == list(range(1, 16, 2))"""
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_one_shared_key_leaves_the_other_outputs_paired_by_their_words():
    reference = network(lambda y: {"logits": y, "pred_boxes": -y, "states": [y.sin(), y.cos()]})

    def flat(first, second):
        return network(
            lambda y: {"logits": y, "boxes": -y, "states.0": first(y), "states.1": second(y)}
        )

    assert judged(flat(torch.sin, torch.cos), reference)[0].ok
    assert not judged(flat(torch.cos, torch.sin), reference)[0].ok
