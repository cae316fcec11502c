"""An encoder-decoder with cross-attention whose port is (tokens, batch, channels) inside."""

import math

import torch
from torch import nn

from .port import Bug, Port
from .weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    generator,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, VOCABULARY, PADDING = 32, 4, 80, 0


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, x, context, mask=None):
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.q_proj(x), self.k_proj(context), self.v_proj(context))
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.self_attn_norm, self.self_attn = nn.LayerNorm(WIDTH), Attention()
        if decoder:
            self.cross_attn_norm, self.cross_attn = nn.LayerNorm(WIDTH), Attention()
        self.final_norm = nn.LayerNorm(WIDTH)
        self.fc1, self.activation, self.fc2 = nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH)

    def forward(self, x, mask, memory):
        y = self.self_attn_norm(x)
        x = x + self.self_attn(y, y, mask if memory is None else None)
        if memory is not None:
            x = x + self.cross_attn(self.cross_attn_norm(x), memory, mask)
        return x + self.fc2(self.activation(self.fc1(self.final_norm(x))))


class Stack(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(decoder) for _ in range(2))
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, ids, mask, memory=None):
        x = self.embed_tokens(ids) * WIDTH**0.5
        periods = 10_000 ** (torch.arange(0, WIDTH, 2, device=x.device) / WIDTH)
        angles = torch.arange(ids.shape[1], device=x.device)[:, None] / periods
        x = x + torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)
        for layer in self.layers:
            x = layer(x, mask, memory)
        return self.layer_norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Stack(decoder=False), Stack(decoder=True)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, source, target):
        mask = (source != PADDING)[:, None, None]
        return self.lm_head(self.decoder(target, mask, self.encoder(source, mask)))


class Lookup(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.table = copy_embedding(source)
        self.scale, self.interleaved = WIDTH**0.5, False

    def forward(self, ids):
        x = self.table(ids)
        rates = (torch.arange(WIDTH // 2, device=x.device) * -2 * math.log(10_000) / WIDTH).exp()
        angles = torch.arange(len(ids), device=x.device)[:, None, None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], -1 if self.interleaved else -2)
        return (x.float() * self.scale + waves.flatten(-2)).to(x.dtype)


class Attend(nn.Module):
    """Norm and attention; `hidden` is true where a key must not be seen."""

    def __init__(self, source, norm):
        super().__init__()
        self.norm = copy_layer_norm(norm)
        self.query, self.key = copy_linear(source.q_proj), copy_linear(source.k_proj)
        self.value, self.merge = copy_linear(source.v_proj), copy_linear(source.out_proj)
        self.masked = True

    def forward(self, x, hidden, memory=None):
        x = self.norm(x)
        context = x if memory is None else memory
        q, k, v = (
            part.unflatten(-1, (HEADS, -1))
            for part in (self.query(x), self.key(context), self.value(context))
        )
        scores = torch.einsum("qbhd,kbhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
        if self.masked:
            scores = scores.masked_fill(hidden, -torch.inf)
        mixed = torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1).to(x.dtype), v)
        return self.merge(mixed.flatten(2))


def feed_forward(source):
    return nn.Sequential(
        copy_layer_norm(source.final_norm),
        copy_linear(source.fc1),
        nn.ReLU(),
        copy_linear(source.fc2),
    )


class Reader(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attend = Attend(source.self_attn, source.self_attn_norm)
        self.feed = feed_forward(source)

    def forward(self, x, padding):
        x = x + self.attend(x, padding)
        return x + self.feed(x)


class Writer(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attend = Attend(source.self_attn, source.self_attn_norm)
        self.consult = Attend(source.cross_attn, source.cross_attn_norm)
        self.feed = feed_forward(source)

    def forward(self, x, future, memory, padding):
        x = x + self.attend(x, future)
        x = x + self.consult(x, padding, memory)
        return x + self.feed(x)


class SequenceFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        encoder, decoder = reference.encoder, reference.decoder
        self.source_lookup = Lookup(encoder.embed_tokens)
        self.readers = nn.ModuleList(Reader(layer) for layer in encoder.layers)
        self.memory_norm = copy_layer_norm(encoder.layer_norm)
        self.target_lookup = Lookup(decoder.embed_tokens)
        self.writers = nn.ModuleList(Writer(layer) for layer in decoder.layers)
        self.last_norm = copy_layer_norm(decoder.layer_norm)
        self.logits = copy_linear(reference.lm_head)
        self.normalize_memory = bug != "missing_memory_norm"

    def forward(self, source, target):
        padding = source.eq(PADDING)[:, None, None]
        memory = self.source_lookup(source.T)
        for reader in self.readers:
            memory = reader(memory, padding)
        if self.normalize_memory:
            memory = self.memory_norm(memory)
        x = self.target_lookup(target.T)
        future = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)
        for writer in self.writers:
            x = writer(x, future, memory, padding)
        return self.logits(self.last_norm(x)).transpose(0, 1).contiguous()


def make_port(reference, bug):
    port = SequenceFirst(reference, bug)
    if bug == "interleaved_positions":
        port.source_lookup.interleaved = port.target_lookup.interleaved = True
    if bug == "wrong_activation":
        port.readers[1].feed[2] = nn.GELU()
    if bug == "missing_scale":
        port.target_lookup.scale = 1
    if bug == "ignored_padding":
        port.writers[0].consult.masked = False
    if bug == "missing_causal_mask":
        port.writers[1].attend.masked = False
    if bug == "self_attention_weights":
        port.writers[1].consult.key = copy_linear(reference.decoder.layers[1].self_attn.k_proj)
    if bug == "one_percent":
        scale_output(port.writers[0].consult.merge, 1.01)
    if bug == "one_channel":
        scale_channel(port.readers[0].feed[3], 13, 1.3)
    return port.eval()


def make_inputs():
    random = generator(108)
    source = torch.randint(1, VOCABULARY, (2, 11), generator=random)
    source[1, 7:] = PADDING
    return [source, torch.randint(1, VOCABULARY, (2, 9), generator=random)]


PORT = Port(
    "translator",
    lambda: seeded(Reference, 8),
    make_port,
    make_inputs,
    {
        "interleaved_positions": Bug("source_lookup", "Both lookups interleave sines and cosines."),
        "one_channel": Bug("readers.0.feed.3", "Output channel 13 is 30% too large."),
        "wrong_activation": Bug("readers.1.feed.2", "The activation is GELU, not ReLU."),
        "missing_memory_norm": Bug("", "The encoder's final layer norm is skipped."),
        "missing_scale": Bug("target_lookup", "The target's embeddings are not scaled."),
        "ignored_padding": Bug("writers.0.consult", "Cross-attention sees the source's padding."),
        "one_percent": Bug("writers.0.consult.merge", "The output is 1% too large."),
        "missing_causal_mask": Bug("writers.1.attend", "Self-attention sees later tokens."),
        "self_attention_weights": Bug("writers.1.consult.key", "It has self-attention's weights."),
    },
)
