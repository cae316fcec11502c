"""A GPT-2 decoder whose port stores weights as (inputs, outputs) and splits the fused qkv."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import (
    copy_embedding,
    copy_layer_norm,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, VOCABULARY = 48, 4, 100


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU("tanh")
        self.c_proj = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.c_proj(self.act(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), CausalAttention()
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), Perceptron()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(32, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(4))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, ids):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        for block in self.h:
            x = block(x)
        return functional.linear(self.ln_f(x), self.wte.weight)


class Dense(nn.Module):
    """A linear layer whose weight has the shape (inputs, outputs)."""

    def __init__(self, weight, bias=None):
        super().__init__()
        self.weight, self.bias = own(weight.T), own(bias)

    def forward(self, x):
        y = x @ self.weight
        return y if self.bias is None else y + self.bias


class AttentionStep(nn.Module):
    """Norm, attention and the residual sum."""

    def __init__(self, source, index, bug):
        super().__init__()
        fused, output = source.attn.c_attn, source.attn.c_proj
        self.norm = copy_layer_norm(source.ln_1)
        self.q, self.k, self.v = map(Dense, fused.weight.chunk(3), fused.bias.chunk(3))
        self.out = Dense(output.weight, output.bias)
        self.scale = 1 if bug == "missing_scale" and index == 2 else (WIDTH // HEADS) ** -0.5
        self.first_hidden = 2 if bug == "mask_off_by_one" else 1

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (layer(y).unflatten(-1, (HEADS, -1)) for layer in (self.q, self.k, self.v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * self.scale
        future = torch.ones_like(scores, dtype=torch.bool).triu(self.first_hidden)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1).to(x.dtype)
        return x + self.out(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))


class FeedStep(nn.Module):
    """Norm, feed-forward layers and the residual sum."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(source.ln_2)
        self.expand = Dense(source.mlp.c_fc.weight, source.mlp.c_fc.bias)
        self.contract = Dense(source.mlp.c_proj.weight, source.mlp.c_proj.bias)
        self.late_residual = bug == "residual_after_norm" and index == 1

    def forward(self, x):
        y = self.norm(x)
        update = self.contract(functional.gelu(self.expand(y), approximate="tanh"))
        return (y if self.late_residual else x) + update


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens, self.places = copy_embedding(reference.wte), own(reference.wpe.weight)
        self.steps = nn.Sequential()
        for index, block in enumerate(reference.h):
            self.steps.extend([AttentionStep(block, index, bug), FeedStep(block, index, bug)])
        self.last_norm = copy_layer_norm(reference.ln_f)
        self.unembed = Dense(reference.wte.weight)
        self.normalize = bug != "missing_final_norm"

    def forward(self, ids):
        x = self.steps(self.tokens(ids) + self.places[: ids.shape[1]])
        return self.unembed(self.last_norm(x) if self.normalize else x)


def make_port(reference, bug):
    port = Decoder(reference, bug)
    if bug == "transposed_weight":
        port.steps[2].out.weight = own(reference.h[1].attn.c_proj.weight)
    if bug == "dropped_bias":
        port.steps[4].q.bias = None
    if bug == "neighbour_weights":
        neighbour = reference.h[2].mlp.c_fc
        port.steps[7].expand = Dense(neighbour.weight, neighbour.bias)
    if bug == "one_percent":
        scale_output(port.steps[1].expand, 1.01)
    if bug == "one_channel":
        scale_channel(port.steps[6].v, 20, 1.3, axis=1)
    return port.eval()


PORT = Port(
    "gpt2",
    lambda: seeded(Reference, 5),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 12), generator=generator(105))],
    {
        "mask_off_by_one": Bug("steps.0", "In every block, each token also sees the next one."),
        "one_percent": Bug("steps.1.expand", "The output is 1% too large."),
        "transposed_weight": Bug("steps.2.out", "The square weight is loaded without transposing."),
        "residual_after_norm": Bug("steps.3", "The residual is taken after the norm."),
        "dropped_bias": Bug("steps.4.q", "The query's bias is dropped."),
        "missing_scale": Bug("steps.4", "The attention scores are not scaled."),
        "one_channel": Bug("steps.6.v", "Output channel 20 is 30% too large."),
        "neighbour_weights": Bug("steps.7.expand", "It has the previous block's weights."),
        "missing_final_norm": Bug("", "The final layer norm is skipped."),
    },
)
