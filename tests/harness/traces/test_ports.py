import copy
import io
import json

import gguf
import jax
import numpy as np
import pytest
import torch
import transformers
from port_support import said
from safetensors.torch import save_file
from torch import nn

import tensorprint as tp
from benchmarks import llama_port
from benchmarks.ports import traced, write_gguf
from tensorprint.harness import compare_traces, record, tap

pytestmark = pytest.mark.framework

IDS = torch.randint(0, 128, (1, 24), generator=torch.Generator().manual_seed(0))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def reference():
    return llama_port.tiny_reference()


@pytest.fixture(scope="module")
def expected(reference):
    return traced(reference, IDS)


def ported(reference, bug=None, dtype=torch.float32):
    return traced(llama_port.build(reference, bug, dtype), IDS)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("bug", llama_port.BUGS)
def test_each_bug_is_located(reference, expected, bug, dtype):
    result = compare_traces(ported(reference, bug, dtype), expected)
    assert (result.ok, result.culprit) == (False, llama_port.BUGS[bug][0])
    lines = str(result).splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 100


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_port_agrees(reference, expected, dtype):
    result = compare_traces(ported(reference, None, dtype), expected)
    result.assert_ok()
    pairs = {pair.actual: pair.expected for pair in result.pairs}
    assert pairs["blocks.1.attn.qkv"] == "model.layers.1.self_attn.q_proj | k_proj | v_proj"
    assert compare_traces(expected, ported(reference, None, dtype)).ok


def test_weights_that_went_through_q8_0_agree(reference, expected):
    rounded, kind = copy.deepcopy(reference), gguf.GGMLQuantizationType.Q8_0
    for weight in (each.data for each in rounded.parameters() if each.ndim == 2):
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    assert compare_traces(ported(rounded), expected).ok
    assert compare_traces(ported(rounded, "gelu"), expected).culprit == "blocks.0.ffn.act"


def test_the_report(reference, expected):
    swapped = compare_traces(ported(reference, "kv_swapped"), expected)
    assert "columns 64:96 and 96:128 are swapped" in said(swapped)
    assert (
        json.loads(json.dumps(swapped.to_dict(), allow_nan=False))["culprit"] == "blocks.2.attn.qkv"
    )
    assert "tp-view" in swapped.to_html()
    with pytest.raises(tp.MismatchError):
        swapped.assert_ok()
    unscaled = compare_traces(ported(reference, "no_scale"), expected)
    assert "between blocks.0.attn.cache and blocks.0.attn.out" in said(unscaled)


def test_what_cannot_be_paired_is_not_ok(reference, expected):
    other = traced(llama_port.build(reference), IDS.flip(1))
    for actual, words in (
        (other, "different inputs"),
        ({}, "holds no tensor"),
        ([np.arange(99.0)], "could be paired"),
    ):
        result = compare_traces(actual, expected)
        assert (result.ok, result.culprit) == (False, None) and words in str(result)


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_pairs_of_other_architectures(dtype):
    torch.manual_seed(0)
    resnet = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[2, 2])
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
    }
    experts = transformers.MixtralConfig(
        vocab_size=128, num_key_value_heads=2, initializer_range=0.1, **sizes
    )
    for config, given in ((resnet, torch.randn(2, 3, 64, 64)), (experts, IDS)):
        model = transformers.AutoModel.from_config(config).eval()
        narrow = given.to(dtype) if given.is_floating_point() else given
        compare_traces(
            traced(copy.deepcopy(model).to(dtype), narrow), traced(model, given)
        ).assert_ok()


def test_recording_changes_nothing_and_always_cleans_up():
    model = nn.Sequential(nn.Linear(4, 4), relu := nn.ReLU(inplace=True), nn.Linear(4, 4), relu)
    x = torch.randn(9, 4)
    with record(model) as trace:
        assert torch.equal(model(x), relu.forward(model[2].forward(model[0].forward(x).relu())))
    assert list(trace)[:4] == ["(root):in0", "0:in0", "0", "1:in0"] and "1#2" in trace
    assert (trace["0"] < 0).any()  # It was copied before the ReLU wrote over it.
    with pytest.raises(RuntimeError), record(model, only="2") as trace:
        model(x)
        model(x.T)
    assert list(trace) == ["2:in0", "2"]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_show_names_the_step_where_nan_arises():
    model = nn.Sequential(
        nn.Linear(9, 9), nn.Sequential(nn.Threshold(0, torch.nan)), nn.Linear(9, 9)
    )
    tp.show(traced(model, torch.randn(9, 9)), file=(file := io.StringIO()))
    assert "first arises in 1.0 (Threshold), from finite inputs" in file.getvalue()


def test_a_trace_spills_and_is_saved(reference, expected, cli, monkeypatch):
    monkeypatch.setattr("tensorprint.harness.traces.trace.MAX_BYTES_IN_MEMORY", 10_000)
    actual = ported(reference, "gelu", torch.bfloat16)
    assert "in a file" in repr(actual["head"])
    actual.save("a.npz")
    expected.save("e.npz")
    assert list(tp.load("a.npz")) == list(actual)
    assert (
        compare_traces(tp.load("a.npz"), tp.load("e.npz")).to_dict()
        == compare_traces(actual, expected).to_dict()
    )
    status, out, _ = cli("diff", "a.npz", "e.npz", "--trace")
    assert status == 1 and out.startswith("The port goes wrong in blocks.0.ffn.act")


def test_a_jax_port_through_taps_that_were_compiled_before():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 48), nn.SiLU(), nn.Linear(48, 32)), torch.randn(9, 32)
    w1, b1, w2, b2 = (each.detach().numpy() for each in model.parameters())
    for activation, culprit in ((jax.nn.silu, None), (jax.nn.gelu, "act")):
        port = jax.jit(
            lambda x, f=activation: tap("down", tap("act", f(tap("up", x @ w1.T + b1))) @ w2.T + b2)
        )
        assert "callback" not in str(jax.make_jaxpr(port)(x.numpy()))
        port(x.numpy())
        with record() as actual:
            port(x.numpy())
        result = compare_traces(actual, traced(model, x))
        assert (list(actual), result.ok, result.culprit) == (
            ["up", "act", "down"],
            culprit is None,
            culprit,
        )


def test_a_q8_0_gguf_against_its_source(reference, cli):
    weights = {name: each.clone() for name, each in reference.state_dict().items()}
    save_file(weights, "model.safetensors")
    write_gguf("good.gguf", weights, reference.config)
    status, out, _ = cli("diff", "good.gguf", "model.safetensors", "--by-value")
    assert (
        status == 0
        and "blk.*.attn_q.weight = model.layers.*.self_attn.q_proj.weight, rows permuted" in out
    )
    assert cli("diff", "model.safetensors", "good.gguf", "--by-value")[0] == 0
    weights["model.layers.1.self_attn.q_proj.weight"][0, :32] = 0
    weights["model.layers.3.mlp.up_proj.weight"] = weights["model.layers.2.mlp.up_proj.weight"]
    write_gguf("bad.gguf", weights, reference.config)
    result = tp.compare(tp.load("bad.gguf"), tp.load("model.safetensors"), pair_by="value")
    assert [name for name, leaf in result.leaves.items() if not leaf.ok] == [
        "blk.1.attn_q.weight",
        "blk.3.ffn_up.weight",
    ]
    assert "blk.3.ffn_up.weight breaks its pattern" in str(result)


def test_fused_and_transposed_weights_pair_either_way(reference):
    ours, theirs = llama_port.build(reference).state_dict(), reference.state_dict()
    assert "blocks.*.ffn.down.w = model.layers.*.mlp.down_proj.weight, transposed" in str(
        tp.compare(ours, theirs, pair_by="value")
    )
    assert (
        tp.compare(ours, theirs, pair_by="value").ok
        and tp.compare(theirs, ours, pair_by="value").ok
    )
    for bug in ("kv_swapped", "out_transposed", "neighbour_weights"):
        broken = llama_port.build(reference, bug).state_dict()
        assert not tp.compare(broken, theirs, pair_by="value").ok
        assert not tp.compare(theirs, broken, pair_by="value").ok
