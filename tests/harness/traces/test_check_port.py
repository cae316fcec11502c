import copy
import itertools
import threading

import accelerate
import numpy as np
import pytest
import torch
import transformers
from onnx import numpy_helper, parser, save
from port_support import Apply, said
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import tensorprint as tp
from benchmarks import llama_port
from benchmarks.small_ports import PORTS
from tensorprint.harness import check_port

pytestmark = pytest.mark.framework

X = torch.randn(24, 64, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 64), nn.LayerNorm(64), nn.Linear(64, 48)
    )


def ported(dtype, activation=None):
    port = network().to(dtype)
    port[1] = port[1] if activation is None else Apply(activation)
    return port


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    ["resnet", "mobilenet", "vit", "bert", "gpt2", "llama", "mixture", "translator", "unet", "gru"],
)
def test_small_ports(name, dtype):
    port = PORTS[name]
    reference, inputs = port.make_reference(), port.make_inputs()
    check_port(port.make_port(reference, None).to(dtype), reference, inputs).assert_ok()
    result = check_port(port.make_port(reference, "one_channel").to(dtype), reference, inputs)
    assert result.culprit == port.bugs["one_channel"].culprit


@pytest.mark.parametrize("bug", ["norm_eps", "kv_swapped", "no_final_norm", "fp16_overflow"])
def test_the_llama_port(bug):
    reference, ids = llama_port.tiny_reference(), torch.arange(24)[None] * 5
    result = check_port(
        llama_port.build(reference, bug, torch.bfloat16), reference, {"input_ids": ids}
    )
    assert result.culprit == llama_port.BUGS[bug][0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_tenth_of_a_percent_shows_in_any_type(dtype):
    passed = check_port(ported(dtype), network(), [X])
    assert passed.ok and passed.sensitivity < 1e-4
    result = check_port(ported(dtype, lambda x: F.silu(x) * 1.001), network(), [X])
    assert result.culprit == "1" and "wrong in any precision" in said(result)
    assert "in module 1 (Apply, step 3 of 6)" in said(result)


@pytest.mark.parametrize(
    ("dtype", "activation", "words"),
    [
        (torch.float16, lambda x: F.silu(x * 1e5 / 1e5), "right in float32, wrong in float16"),
        (
            torch.float32,
            lambda x: F.silu(x.bfloat16()).float(),
            "right in float32, wrong in bfloat16",
        ),
        (
            torch.bfloat16,
            lambda x: F.gelu(x) if x.dtype == torch.bfloat16 else F.silu(x),
            "goes wrong",
        ),
    ],
)
def test_overflow_stray_casts_and_branches_on_the_dtype(dtype, activation, words):
    result = check_port(ported(dtype, activation), network(), [X])
    assert result.culprit == "1" and words in said(result)


def test_a_rounded_buffer_is_a_bug_only_where_its_error_grows():
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.inv_freq = nn.Buffer(1e4 ** -torch.linspace(0, 1, 64))

        def forward(self, x):
            return x * (torch.arange(len(x))[:, None] * self.inv_freq.float()).cos().to(x.dtype)

    norm = nn.BatchNorm1d(64).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    for first, culprit in ((norm, None), (Waves(), "0")):
        reference = nn.Sequential(first, network())
        result = check_port(copy.deepcopy(reference).bfloat16(), reference, [X.repeat(16, 1)])
        assert (result.ok, result.culprit) == (culprit is None, culprit)
    assert "0.inv_freq" in said(result)


def test_quantised_weights_get_their_measured_share():
    def quantised(model):
        for weight in (x.data for x in model.parameters() if x.ndim == 2):
            step = weight.abs().amax(1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
        return model

    assert check_port(quantised(network()), network(), [X]).ok
    scaled = quantised(ported(torch.float32, lambda x: F.silu(x) * 1.01))
    assert check_port(scaled, network(), [X]).culprit == "1"
    slightly = quantised(ported(torch.float32, lambda x: F.silu(x) * 1.001))
    assert check_port(slightly, quantised(network()), [X]).culprit == "1"


def test_both_models_are_left_as_they_were_also_after_an_error():
    class Stateful(nn.Module):
        def __init__(self, fails=False):
            super().__init__()
            self.norm, self.body, self.fails = nn.BatchNorm1d(64), network(), fails
            self.cache, self.seen, self.calls = nn.Buffer(torch.zeros(4096, 64)), [], 0

        def forward(self, x):
            self.cache[self.calls] += x[0]
            self.calls += 1
            self.seen.append(x.add_(1))
            y = self.body(self.norm(x) + self.cache[0] * len(self.seen))
            assert not self.fails
            return y

    port, reference, x = Stateful().bfloat16(), Stateful(), X.clone()
    before, random = (
        [copy.deepcopy(m.state_dict()) for m in (port, reference)],
        torch.get_rng_state(),
    )
    assert check_port(port, reference, [x], backward=True).ok
    assert torch.equal(torch.get_rng_state(), random)
    port.fails = True
    with pytest.raises(AssertionError):
        check_port(port, reference, [x])
    for model, state in zip((port, reference), before, strict=True):
        tp.assert_equal(model.state_dict(), state)
        assert (model.calls, model.seen, model.training) == (0, [], True)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        assert all(
            weight.grad is None and not weight._backward_hooks for weight in model.parameters()
        )
    assert torch.equal(x, X)


def test_torchs_own_encoder_with_a_padding_mask():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    reference = nn.TransformerEncoder(layer, 2).eval()
    is_padded = torch.arange(8) >= torch.tensor([[8], [4], [6]])
    inputs = {"src": X.view(3, 8, 64), "src_key_padding_mask": is_padded}
    port = copy.deepcopy(reference).bfloat16()
    check_port(port, reference, inputs).assert_ok()
    port.layers[1].norm1.eps = 1e-3
    assert check_port(port, reference, inputs).culprit == "layers.1.norm1"
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_nested_tensor_in_16_bits_is_judged_as_it_is():
    def wrap(model):
        nest = Apply(lambda x: torch.nested.nested_tensor([x[:16], x[16:]]))
        return nn.Sequential(nest, model[0], Apply(lambda x: x.to_padded_tensor(0)))

    result = check_port(wrap(ported(torch.bfloat16)), wrap(network()), [X])
    assert result.ok and "cannot be widened (a sparse or nested tensor)" in said(result)


def test_modules_under_vmap():
    class Mapped(nn.Sequential):
        def forward(self, x):
            return torch.vmap(self[0])(x)

    check_port(Mapped(ported(torch.bfloat16)), network(), [X]).assert_ok()
    assert check_port(Mapped(ported(torch.bfloat16, F.gelu)), network(), [X]).culprit == "0.1"


def test_an_embedding_among_the_outputs_is_judged_in_float32():
    torch.manual_seed(0)
    reference, ids = nn.Embedding(50, 64), torch.arange(24)
    assert check_port(copy.deepcopy(reference).bfloat16(), reference, [ids]).sensitivity < 1e-4


def test_an_rnn_gets_its_input_in_its_own_dtype():
    reference = nn.GRU(64, 32)
    check_port(copy.deepcopy(reference).bfloat16(), reference, [X]).assert_ok()


@pytest.mark.parametrize(
    "allocate", [torch.empty_like, torch.zeros_like, lambda x: x, lambda x: torch.empty(x.shape)]
)
def test_a_kernel_outside_torch_is_judged_as_it_is(allocate):
    def kernel(x):
        out = allocate(x)
        out.numpy()[...] = x.numpy() / (1 + np.exp(-np.float32(x.numpy())))
        return out.to(x.dtype)

    result = check_port(ported(torch.float16, kernel), network(), [X])
    assert result.ok and "The port cannot be widened (a kernel outside torch)" in said(result)
    assert (
        check_port(ported(torch.float16, lambda x: kernel(x) * 1.05), network(), [X]).culprit == "1"
    )


def test_a_module_on_another_thread():
    class Threaded(nn.Sequential):
        def forward(self, x):
            results = []
            thread = threading.Thread(target=lambda: results.append(self[0](x)))
            thread.start(), thread.join()
            return results[0]

    result = check_port(Threaded(ported(torch.bfloat16)), network(), [X.bfloat16()])
    assert result.ok and "cannot be widened (it runs on several threads)" in said(result)
    assert check_port(Threaded(ported(torch.float32, F.gelu)), network(), [X]).culprit == "0.1"


def test_dropout_that_is_left_on_gets_no_culprit():
    result = check_port(nn.Sequential(network(), nn.Dropout(0.1)), network(), [X])
    assert (result.ok, result.culprit) == (False, None) and ".eval()" in said(result)


def test_a_port_with_another_signature():
    class Transposed(nn.Sequential):
        def forward(self, *, columns):
            return self[0](columns.T)

    port = Transposed(ported(torch.bfloat16))
    assert (
        check_port(port, network(), [X], port_inputs={"columns": X.T.bfloat16()}).sensitivity < 1e-4
    )
    result = check_port(port, network(), [X], port_inputs={"columns": X.T.flip(0)})
    assert result.culprit is None and "different inputs" in said(result)


class WrongWeightGradient(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight - self.weight.detach(), self.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients(dtype):
    assert "gradients agree" in said(check_port(ported(dtype), network(), [X], backward=True))
    wrong = ported(dtype, lambda x: x * x.sigmoid().detach())
    assert check_port(wrong, network(), [X]).ok
    result = check_port(wrong, network(), [X], backward=True)
    assert result.culprit == "1" and result.findings[-1].details["backward"]
    assert (
        check_port(
            ported(dtype, lambda x: F.silu(x).detach()), network(), [X], backward=True
        ).culprit
        == "1"
    )
    wrong = ported(dtype)
    wrong[2].__class__ = WrongWeightGradient
    assert check_port(wrong, network(), [X], backward=True).culprit == "2"


@pytest.mark.parametrize("name", ["resnet", "bert", "llama", "vit", "mixture"])
def test_the_gradients_of_ports_with_other_weights_agree(name):
    reference, inputs = PORTS[name].make_reference(), PORTS[name].make_inputs()
    for dtype in (torch.float32, torch.bfloat16):
        check_port(
            PORTS[name].make_port(reference, None).to(dtype), reference, inputs, backward=True
        ).assert_ok()


@pytest.mark.parametrize(("gate", "culprit"), [("Sigmoid", None), ("HardSigmoid", "gate")])
def test_an_onnx_model_on_either_side(gate, culprit, tmp_path):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        network (float[n, 64] x) => (float[n, 64] y) {{
            [up] h = Gemm<transB = 1>(x, w0, b0)
            [gate] s = {gate}(h)
            [product] a = Mul(h, s)
            [down] y = Gemm<transB = 1>(a, w2, b2)
        }}""")
    module = network()[:3]
    for name, weight in module.named_parameters():
        model.graph.initializer.append(
            numpy_helper.from_array(weight.detach().numpy(), name[2] + name[0])
        )
    save(model, path := tmp_path / "model.onnx")
    result = check_port(path, module, [X])
    assert (result.ok, result.culprit) == (culprit is None, culprit) and "ONNX" in said(result)
    assert culprit is None or "gate (HardSigmoid," in said(result)
    assert check_port(module, str(path), {"x": X.numpy()}).culprit == (culprit and "1")
    assert check_port(path, path, [X]).ok
    with pytest.raises(tp.TensorPrintError, match="two torch modules"):
        check_port(path, module, [X], backward=True)


def test_a_function_is_no_model():
    with pytest.raises(tp.TensorPrintError, match="torch module or an ONNX model"):
        check_port(torch.sin, network(), [X])


@pytest.mark.parametrize(
    ("name", "bug", "culprit"),
    [
        ("regnet", "one_percent", "cells.0.skip"),
        ("gemma", "wrong_score_scale", "stages.3.mix.inner"),
        ("conformer", "one_percent", "blocks.2.attend.out"),
        ("conformer", "full_step", "blocks.1.closing.down"),
        ("resnet", "one_percent", "units.2.first"),
        ("mixture", "one_percent", "blocks.1.sparse.workers.1.up"),
        ("beit", None, None),
    ],
)
def test_folded_weights_in_bfloat16_neither_hide_a_bug_nor_draw_the_blame(name, bug, culprit):
    port = PORTS[name]
    reference = port.make_reference()
    result = check_port(port.make_port(reference, bug).bfloat16(), reference, port.make_inputs())
    assert (result.ok, result.culprit) == (bug is None, culprit)
    assert bug or "within its weights' rounding" in said(result)


@pytest.mark.parametrize(
    ("name", "bug"),
    [("gru", "flipped_update"), ("gru", "dropped_bias")],
)
def test_a_step_that_is_given_a_slice(name, bug):
    port = PORTS[name]
    reference = port.make_reference()
    result = check_port(port.make_port(reference, bug), reference, port.make_inputs())
    assert result.culprit == port.bugs[bug].culprit


class Attend(nn.Module):
    """Attention with a learned bias for each distance, by `flex_attention` or by plain ops."""

    def __init__(self, uses_flex, sign=1):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.slope = nn.Linear(64, 96), nn.Parameter(torch.rand(1) / 20)
        self.uses_flex, self.sign = uses_flex, sign

    def forward(self, x):
        q, k, v = self.project(x)[None, None].chunk(3, -1)
        slope, positions = self.slope.detach() * self.sign, torch.arange(len(x))
        if self.uses_flex:
            return flex_attention(q, k, v, lambda score, b, h, i, j: score + slope[0] * (j - i))
        return (q @ k.mT / 32**0.5 + slope * (positions - positions[:, None])).softmax(-1) @ v


def test_flex_attention_is_widened():
    result = check_port(Attend(True).bfloat16(), Attend(False), [X])
    assert result.ok and result.sensitivity < 1e-4
    assert check_port(Attend(True, 1.01).bfloat16(), Attend(False), [X]).culprit == ""


def test_a_port_with_cond_is_judged_as_it_is():
    port = ported(
        torch.bfloat16, lambda x: torch.cond(x.sum().isfinite(), lambda: F.silu(x), lambda: -x)
    )
    result = check_port(port, network(), [X])
    assert result.ok and "cannot be widened (cond)" in said(result)


def test_inference_mode():
    def activation(x):
        return F.silu(x.float()).to(x.dtype).T.contiguous().T

    with torch.inference_mode():
        port = ported(torch.bfloat16, activation)
        inside = check_port(port, network(), [X])
    outside = check_port(port, network(), [X])
    port.forward = torch.inference_mode()(port.forward)
    for result in (inside, outside, check_port(port, network(), [X])):
        assert result.ok and result.sensitivity < 1e-4


def test_weights_that_share_one_storage_are_rounded_one_by_one():
    reference, port = network(), ported(torch.bfloat16)
    port[4] = reference[4]  # This layer keeps its float32 weights.
    port[3].register_forward_hook(lambda _, args, output: output.float())
    reference = copy.deepcopy(reference)
    flat = nn.utils.parameters_to_vector(reference.parameters()).detach()
    nn.utils.vector_to_parameters(flat, reference.parameters())
    result = check_port(port, reference, [X])
    assert result.ok and result.sensitivity < 1e-4


def test_offloaded_weights_are_judged_as_they_are():
    result = check_port(accelerate.cpu_offload(ported(torch.bfloat16), "cpu"), network(), [X])
    assert result.ok and "cannot be widened (its weights are offloaded)" in said(result)
    reference = accelerate.cpu_offload(network(), "cpu")
    check_port(ported(torch.bfloat16), reference, [X]).assert_ok()
    assert check_port(ported(torch.bfloat16, F.gelu), reference, [X]).culprit == "1"


def test_an_output_of_zeros_is_named_as_the_reason_for_no_verdict():
    reference = network()
    for weight in reference[4].parameters():
        nn.init.zeros_(weight)
    result = check_port(copy.deepcopy(reference).bfloat16(), reference, [X])
    assert not result.ok and "is all zeros in both runs" in said(result)


def test_pooling_does_not_make_a_batch_norms_statistics_the_culprit():
    torch.manual_seed(0)
    layers = [
        (nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32, momentum=None), nn.SiLU()) for _ in range(6)
    ]
    reference = nn.Sequential(*itertools.chain(*layers), nn.AdaptiveAvgPool2d(1))
    x = torch.randn(2, 32, 48, 48) + 2
    reference(x)
    check_port(copy.deepcopy(reference).bfloat16().eval(), reference.eval(), [x]).assert_ok()


def test_two_norms_with_the_same_output_have_their_own_gradients():
    config = transformers.GPTNeoXConfig(
        vocab_size=99,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
    )
    model, ids = transformers.GPTNeoXModel(config).eval(), torch.arange(24)[None]
    check_port(model, copy.deepcopy(model), [ids], backward=True).assert_ok()


def test_a_single_weight_that_rounds_to_a_simple_number():
    reference = network()
    reference[1] = nn.PReLU(init=0.2035)  # In bfloat16 it is 13/64.
    result = check_port(copy.deepcopy(reference).bfloat16(), reference, [X])
    assert result.ok and result.sensitivity < 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_experts_that_sort_their_tokens_are_not_blamed_for_a_near_tie(seed):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 300}
    config = transformers.JambaConfig(
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        attn_layer_period=1,
        attn_layer_offset=0,
        expert_layer_period=1,
        expert_layer_offset=0,
        use_mamba_kernels=False,
        use_cache=False,
        **sizes,
    )
    torch.manual_seed(seed)
    reference, ids = transformers.JambaModel(config).eval(), torch.randint(300, (2, 60))
    check_port(copy.deepcopy(reference).bfloat16(), reference, [ids]).assert_ok()


def test_a_cache_that_is_returned_beside_the_output():
    def spoil(module, args, output):
        layer = output.past_key_values.layers[1]
        layer.keys = layer.keys.flip(2)

    reference, inputs = llama_port.tiny_reference(), {"input_ids": torch.arange(24)[None] * 5}
    port = copy.deepcopy(reference).bfloat16()
    assert "not compared" not in said(check_port(port, reference, inputs))
    result = check_port(port, reference, inputs, port_inputs=inputs | {"use_cache": False})
    assert result.ok and "so that was not compared" in said(result)
    port.register_forward_hook(spoil)
    result = check_port(port, reference, inputs)
    assert result.culprit == "" and "layers[1].keys differs" in said(result)


def test_an_encoders_padding_hides_none_of_the_decoders_tokens():
    class Translator(nn.Sequential):
        def forward(self, attention_mask, decoder_inputs_embeds):
            return self[0](decoder_inputs_embeds)

    mask = (torch.arange(12) < torch.tensor([[12], [6]])).long()
    inputs = {"attention_mask": mask, "decoder_inputs_embeds": X.view(2, 12, 64)}
    port = ported(torch.float32, lambda x: F.silu(x) * mask[..., None])
    assert check_port(Translator(port), Translator(network()), inputs).culprit == "0.1"
