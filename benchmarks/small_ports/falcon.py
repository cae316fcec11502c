"""A Falcon whose port splits the grouped projection, rotates adjacent pairs and shares a norm."""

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
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, GROUPS, HEAD, THETA = 110, 72, 6, 2, 12, 10000.0
SHARED = HEADS // GROUPS


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        frequencies = THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(x.shape[1]).float(), frequencies).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key_value = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * HEAD, bias=False)
        self.dense = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        fused = self.query_key_value(x).unflatten(-1, (GROUPS, SHARED + 2, HEAD))
        parts = torch.broadcast_tensors(*fused.split([SHARED, 1, 1], 3))
        query, key, value = (part.flatten(2, 3).transpose(1, 2) for part in parts)
        query, key = (part * cos + rotate_half(part) * sin for part in (query, key))
        scores = query @ key.mT / HEAD**0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        return self.dense((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense_h_to_4h = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.act = nn.GELU()
        self.dense_4h_to_h = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.dense_4h_to_h(self.act(self.dense_h_to_4h(x)))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_attn = nn.LayerNorm(WIDTH)
        self.ln_mlp = nn.LayerNorm(WIDTH)
        self.self_attention = Attention()
        self.mlp = FeedForward()

    def forward(self, x, cos, sin):
        for_attention, for_mlp = self.ln_attn(x), self.ln_mlp(x)
        return self.self_attention(for_attention, cos, sin) + self.mlp(for_mlp) + x


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.h = nn.ModuleList(DecoderLayer() for _ in range(4))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.word_embeddings(tokens)
        cos, sin = self.rotary_emb(x)
        for layer in self.h:
            x = layer(x, cos, sin)
        return self.ln_f(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = Transformer()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.transformer(tokens))


def folded(weight, norm):
    """A linear layer that also applies the gain and shift of the norm before it."""
    return linear(weight * norm.weight, weight @ norm.bias)


def paired(rows):
    """Reorder each head's rows so that the two members of a rotary pair are adjacent."""
    return rows.reshape(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)


class Turn(nn.Module):
    """Rotates adjacent pairs of channels by position."""

    def __init__(self, bug):
        super().__init__()
        self.span = WIDTH if bug == "rotary_over_model_width" else HEAD

    def forward(self, x):
        speeds = THETA ** -(torch.arange(0, HEAD, 2) / self.span)
        angles = torch.arange(x.shape[2])[:, None] * speeds
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)


class GroupedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        fused = source.self_attention.query_key_value.weight.view(GROUPS, SHARED + 2, HEAD, WIDTH)
        query, key, value = (part.flatten(0, 2) for part in fused.split([SHARED, 1, 1], 1))
        if bug == "values_from_last_rows" and index == 3:
            value = fused.flatten(0, 2)[-GROUPS * HEAD :]
        if not (bug == "key_rows_not_paired" and index == 1):
            key = paired(key)
        self.to_query = folded(paired(query), source.ln_attn)
        self.to_key = folded(key, source.ln_attn)
        self.to_value = folded(value, source.ln_attn)
        self.turn = Turn(bug)
        self.to_output = copy_linear(source.self_attention.dense)
        self.tiled = bug == "groups_tiled" and index == 2

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.to_query, self.to_key, self.to_value)
        )
        query, key = self.turn(query), self.turn(key)
        heads = torch.arange(HEADS)
        group = heads % GROUPS if self.tiled else heads // SHARED
        mixed = functional.scaled_dot_product_attention(
            query, key[:, group], value[:, group], is_causal=True
        )
        return self.to_output(mixed.transpose(1, 2).flatten(2))


class Parallel(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        norm = source.ln_attn if bug == "attention_norm_for_both" and index == 2 else source.ln_mlp
        self.standardize = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.attend = GroupedAttention(source, index, bug)
        self.widen = folded(source.mlp.dense_h_to_4h.weight, norm)
        self.narrow = copy_linear(source.mlp.dense_4h_to_h)
        self.sequential = bug == "branches_in_sequence" and index == 1

    def forward(self, x):
        normed = self.standardize(x)
        x = x + self.attend(normed)
        if self.sequential:
            normed = functional.layer_norm(x, (WIDTH,))
        return x + self.narrow(functional.gelu(self.widen(normed)))


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.transformer
        self.lookup = copy_embedding(source.word_embeddings)
        self.stack = nn.Sequential(*(Parallel(layer, i, bug) for i, layer in enumerate(source.h)))
        self.readout = nn.Sequential(copy_layer_norm(source.ln_f), copy_linear(reference.lm_head))

    def forward(self, tokens):
        return self.readout(self.stack(self.lookup(tokens)))


def make_port(reference, bug):
    port = Decoder(reference, bug)
    if bug == "one_percent":
        scale_output(port.stack[2].attend.to_output, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[3].widen, 101, 1.3)
    return port.eval()


PORT = Port(
    "falcon",
    lambda: seeded(Reference, 201),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 17), generator=generator(301))],
    {
        "rotary_over_model_width": Bug(
            "stack.0.attend.turn", "The frequencies divide by the model's width, not the head's."
        ),
        "key_rows_not_paired": Bug("stack.1.attend.to_key", "The rotary rows are not reordered."),
        "branches_in_sequence": Bug("stack.1", "The feed-forward branch follows the attention."),
        "groups_tiled": Bug("stack.2.attend", "Key and value heads are tiled, not interleaved."),
        "one_percent": Bug("stack.2.attend.to_output", "The output is 1% too large."),
        "attention_norm_for_both": Bug("stack.2.widen", "The attention's norm is folded in."),
        "values_from_last_rows": Bug(
            "stack.3.attend.to_value", "The fused weight is cut as if it were not grouped."
        ),
        "one_channel": Bug("stack.3.widen", "Output channel 101 is 30% too large."),
    },
)
