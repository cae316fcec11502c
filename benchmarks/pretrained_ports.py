"""`check_port` on pretrained models, with slight bugs and with none."""

import copy

import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.small_ports.weights import scale_output
from tensorprint.harness import check_port

TEXT = "Whoever ports a model writes the same script: hooks, a map of names, and a tuned tolerance."
MINILM = "all-MiniLM-L6-v2"


def load(name):
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()


def with_wrong_eps(model):
    for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
        norm.eps = 1e-5
    return next(path for path, x in model.named_modules() if isinstance(x, nn.LayerNorm))


def with_tanh_gelu(model):
    paths = [path for path, x in model.named_modules() if type(x).__name__ == "GELUActivation"]
    for path in paths:
        model.set_submodule(path, nn.GELU("tanh"))
    return paths[0]


def with_folded_norms(model):
    for layer in list(model.modules()):
        if hasattr(layer, "convolution") and hasattr(layer, "normalization"):
            layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = nn.Identity()


def with_norms_folded_in_bfloat16(model):
    with_folded_norms(model.bfloat16())


def with_folded_norms_and_one_percent(model):
    with_folded_norms(model)
    path = "encoder.stages.2.layers.4.layer.1.convolution"
    scale_output(model.get_submodule(path), 1.01)
    return path


def with_eager_attention(model):
    model.set_attn_implementation("eager")


def with_int8_weights(model):
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        step = layer.weight.data.abs().amax(1, keepdim=True) / 127
        layer.weight.data = (layer.weight.data / step).round() * step


def unchanged(model):
    return None


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"sentence-transformers/{MINILM}")
    tokens = dict(tokenizer([TEXT, TEXT[:40]], padding=True, return_tensors="pt"))
    image = [torch.randn(1, 3, 112, 112, generator=torch.Generator().manual_seed(0))]
    correct_edits = (unchanged, with_eager_attention, with_int8_weights)
    encoder_edits = (*correct_edits, with_wrong_eps, with_tanh_gelu)
    decoder_ids = {"decoder_input_ids": tokens["input_ids"][:, :8]}
    text_pair = {name: tokens[name] for name in ("input_ids", "attention_mask")} | decoder_ids
    audio = [torch.randn(1, 8000, generator=torch.Generator().manual_seed(0))]
    resnet_edits = (
        unchanged,
        with_folded_norms,
        with_norms_folded_in_bfloat16,
        with_folded_norms_and_one_percent,
    )
    for name, inputs, edits in (
        (f"sentence-transformers/{MINILM}", tokens, encoder_edits),
        ("facebook/dinov2-small", image, encoder_edits),
        ("microsoft/resnet-50", image, resnet_edits),
        ("google-t5/t5-small", text_pair, correct_edits),
        ("facebook/wav2vec2-base-960h", audio, correct_edits),
    ):
        reference = load(name)
        for edit in edits:
            port = copy.deepcopy(reference)
            culprit = edit(port)
            result = check_port(port.bfloat16(), reference, inputs)
            is_right = result.culprit == culprit and result.ok == (culprit is None)
            print(f"{name}, bfloat16, {edit.__name__}: {result!r} Right: {is_right}")
            print(f"  sensitivity {result.sensitivity}")
    reference = load(f"sentence-transformers/{MINILM}")
    reference.pooler = None  # The export has none.
    exported = hf_hub_download(f"Xenova/{MINILM}", "onnx/model.onnx")
    print(f"{MINILM} against its ONNX export: {check_port(exported, reference, tokens)!r}")
