"""A Phi-2 whose port fuses the projections head by head and folds the scale into the queries."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    seeded,
)

VOCABULARY, WIDTH, HEADS, HEAD, HIDDEN, DEPTH = 130, 80, 4, 20, 192, 4
# Only the first eight channels of a head are rotated.
ROTARY, THETA = 8, 10000


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = 1 / THETA ** (torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        angles = torch.cat([angles, angles], -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def apply_partial_rotary(x, cos, sin):
    turned, passed = x[..., :ROTARY], x[..., ROTARY:]
    swapped = torch.cat([-turned[..., ROTARY // 2 :], turned[..., : ROTARY // 2]], -1)
    return torch.cat([turned * cos + swapped * sin, passed], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.dense = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, x, position, mask):
        shape = (*x.shape[:2], HEADS, HEAD)
        query = apply_partial_rotary(self.q_proj(x).view(shape).transpose(1, 2), *position)
        key = apply_partial_rotary(self.k_proj(x).view(shape).transpose(1, 2), *position)
        value = self.v_proj(x).view(shape).transpose(1, 2)
        scores = query @ key.mT / math.sqrt(HEAD) + mask
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        return self.dense((weights @ value).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.activation_fn = nn.GELU("tanh")

    def forward(self, x):
        return self.fc2(self.activation_fn(self.fc1(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH)
        self.self_attn, self.mlp = Attention(), MLP()

    def forward(self, x, position, mask):
        normed = self.input_layernorm(x)
        return self.self_attn(normed, position, mask) + self.mlp(normed) + x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.rotary_emb = nn.Embedding(VOCABULARY, WIDTH), RotaryEmbedding()
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.final_layernorm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        position = self.rotary_emb(x)
        mask = x.new_full((x.shape[1], x.shape[1]), -math.inf).triu(1)
        for layer in self.layers:
            x = layer(x, position, mask)
        return self.lm_head(self.final_layernorm(x))


def head_by_head(parts):
    """Joins queries, keys and values so that those of one head lie together."""
    return torch.stack([part.unflatten(0, (HEADS, HEAD)) for part in parts], 1).flatten(0, 2)


class Spin(nn.Module):
    """Rotates the queries and keys of a [batch, token, head, 3, channel] tensor."""

    def __init__(self, bug):
        super().__init__()
        self.span = HEAD if bug == "rates_from_whole_head" else ROTARY

    def forward(self, qkv):
        half = ROTARY // 2
        rates = THETA ** (-2 * torch.arange(half, device=qkv.device) / self.span)
        angles = torch.arange(qkv.shape[1], device=qkv.device).view(-1, 1, 1, 1) * rates
        first, second = qkv[..., :2, :ROTARY].float().chunk(2, -1)
        result = qkv.clone()
        result[..., :2, :half] = first * angles.cos() - second * angles.sin()
        result[..., :2, half:ROTARY] = first * angles.sin() + second * angles.cos()
        return result


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0  # The queries are already scaled.

    def forward(self, qkv):
        parts = qkv.permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True, scale=self.scale)
        return mixed.transpose(1, 2)


class Mixer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        weights = [source.q_proj.weight * HEAD**-0.5, source.k_proj.weight, source.v_proj.weight]
        biases = [source.q_proj.bias * HEAD**-0.5, source.k_proj.bias, source.v_proj.bias]
        join = torch.cat if (bug, index) == ("bias_not_regrouped", 1) else head_by_head
        self.qkv = linear(head_by_head(weights), join(biases))
        self.spin, self.core = Spin(bug), Causal()
        weight = source.dense.weight
        if (bug, index) == ("square_weight_transposed", 3):
            weight = weight.T
        self.out = linear(weight, source.dense.bias)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (HEADS, 3, HEAD))
        return self.out(self.core(self.spin(qkv)).flatten(2))


class Gelu(nn.Module):
    def __init__(self, quick):
        super().__init__()
        self.quick = quick

    def forward(self, x):
        if self.quick:
            return x * torch.sigmoid(1.702 * x)
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class ParallelBlock(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        self.ln, self.mixer = (
            copy_layer_norm(layer.input_layernorm),
            Mixer(layer.self_attn, index, bug),
        )
        self.feed = nn.Sequential(
            copy_linear(layer.mlp.fc1), Gelu(bug == "quick_gelu"), copy_linear(layer.mlp.fc2)
        )
        self.skip_from_norm = bug == "residual_after_norm"

    def forward(self, x):
        normed = self.ln(x)
        update = self.mixer(normed) + self.feed(normed)
        return update + (normed if self.skip_from_norm else x)


class Head(nn.Module):
    """The last norm's gain and shift are folded into the output layer."""

    def __init__(self, reference, bug):
        super().__init__()
        norm, last = reference.final_layernorm, reference.lm_head
        self.standardize = nn.LayerNorm(WIDTH, elementwise_affine=False)
        bias = last.bias if bug == "shift_not_folded" else last.bias + last.weight @ norm.bias
        self.logits = linear(last.weight * norm.weight, bias)

    def forward(self, x):
        return self.logits(self.standardize(x))


class MixFormer(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.wte = copy_embedding(reference.embed_tokens)
        self.h = nn.Sequential(
            *(ParallelBlock(layer, index, bug) for index, layer in enumerate(reference.layers))
        )
        self.head = Head(reference, bug)

    def forward(self, tokens):
        return self.head(self.h(self.wte(tokens)))


def make_port(reference, bug):
    port = MixFormer(reference, bug)
    if bug == "scaled_twice":
        port.h[2].mixer.core.scale = None
    if bug == "norm_of_previous_layer":
        port.h[2].ln = copy_layer_norm(reference.layers[1].input_layernorm)
    return port.eval()


PORT = Port(
    "phi",
    lambda: seeded(Reference, 4101),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 28), generator=generator(5101))],
    {
        "rates_from_whole_head": Bug(
            "h.0.mixer.spin", "The rates use the head's size, not the rotated part's."
        ),
        "quick_gelu": Bug("h.0.feed.1", "The GELU is the sigmoid form, not the tanh form."),
        "residual_after_norm": Bug("h.0", "The residual is the normed input."),
        "bias_not_regrouped": Bug("h.1.mixer.qkv", "The bias is not laid out head by head."),
        "norm_of_previous_layer": Bug("h.2.ln", "The norm has the weights of layer 1."),
        "scaled_twice": Bug("h.2.mixer.core", "The default scale is applied to scaled queries."),
        "square_weight_transposed": Bug("h.3.mixer.out", "The weight is transposed."),
        "shift_not_folded": Bug("head.logits", "The last norm's shift is missing from the bias."),
    },
)
