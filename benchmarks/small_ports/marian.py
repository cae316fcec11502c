"""A Marian translator whose port puts time first, fuses keys with values and folds a scale."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, LONGEST = 100, 48, 4, 32
HEAD, PADDING = WIDTH // HEADS, VOCABULARY - 1


class SinusoidalPositions(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(LONGEST)[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("weight", torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, tokens):
        return self.weight[: tokens.shape[1]]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, x, context, hidden):
        query, key, value = (
            part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for part in (self.q_proj(x) * HEAD**-0.5, self.k_proj(context), self.v_proj(context))
        )
        weights = (query @ key.mT).masked_fill(hidden, -math.inf).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.self_attn = Attention()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        if decodes:
            self.encoder_attn = Attention()
            self.encoder_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.activation_fn = nn.SiLU()
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, hidden, memory, padding):
        x = self.self_attn_layer_norm(x + self.self_attn(x, x, hidden))
        if memory is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, memory, padding))
        return self.final_layer_norm(x + self.fc2(self.activation_fn(self.fc1(x))))


class Stack(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.embed_positions = SinusoidalPositions()
        self.layers = nn.ModuleList(Layer(decodes) for _ in range(2))

    def forward(self, tokens, hidden, memory=None, padding=None):
        x = self.embed_tokens(tokens) * math.sqrt(WIDTH) + self.embed_positions(tokens)
        for layer in self.layers:
            x = layer(x, hidden, memory, padding)
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Stack(decodes=False)
        self.decoder = Stack(decodes=True)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.decoder.embed_tokens.weight = self.encoder.embed_tokens.weight
        self.final_logits_bias = nn.Parameter(torch.empty(1, VOCABULARY))

    def forward(self, source, target):
        padding, length = (source == PADDING)[:, None, None], target.shape[1]
        future = target.new_ones(length, length, dtype=torch.bool).triu(1)
        x = self.decoder(target, future, self.encoder(source, padding), padding)
        return self.lm_head(x) + self.final_logits_bias


class Embed(nn.Module):
    """Scaled word vectors plus sinusoids, laid out as time, batch, channels."""

    def __init__(self, source, scaled=True, interleaved=False):
        super().__init__()
        table = source.embed_tokens.weight * (math.sqrt(WIDTH) if scaled else 1)
        self.words = nn.Embedding.from_pretrained(table.detach())
        rates = torch.exp(torch.arange(WIDTH // 2) * -2 * math.log(10000) / WIDTH)
        angles = torch.outer(torch.arange(LONGEST), rates)
        waves = torch.stack([angles.sin(), angles.cos()], 2 if interleaved else 1)
        self.register_buffer("waves", waves.reshape(LONGEST, 1, WIDTH))

    def forward(self, tokens):
        return self.words(tokens.T) + self.waves[: tokens.shape[1]]


class Attend(nn.Module):
    """Attention with its residual and norm. Without a memory it attends to its own input."""

    def __init__(self, source, norm, lookahead=None):
        super().__init__()
        self.query = copy_linear(source.q_proj)
        self.key_value = linear(
            torch.cat([source.k_proj.weight, source.v_proj.weight]),
            torch.cat([source.k_proj.bias, source.v_proj.bias]),
        )
        self.out = copy_linear(source.out_proj)
        self.norm = copy_layer_norm(norm)
        self.lookahead = lookahead

    def forward(self, x, visible=None, memory=None):
        query = self.query(x).unflatten(-1, (HEADS, HEAD)).permute(1, 2, 0, 3)
        pairs = self.key_value(x if memory is None else memory).unflatten(-1, (2, HEADS, HEAD))
        if self.lookahead is not None:
            visible = x.new_ones(len(x), len(x), dtype=torch.bool).tril(self.lookahead)
        mixed = functional.scaled_dot_product_attention(
            query, *pairs.permute(2, 1, 3, 0, 4), visible
        )
        return self.norm(x + self.out(mixed.permute(2, 0, 1, 3).flatten(2)))


class Expand(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.up = copy_linear(source.fc1)
        self.down = copy_linear(source.fc2)
        self.norm = copy_layer_norm(source.final_layer_norm)
        self.activation = functional.silu

    def forward(self, x):
        return self.norm(x + self.down(self.activation(self.up(x))))


class Reader(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attend = Attend(source.self_attn, source.self_attn_layer_norm)
        self.expand = Expand(source)

    def forward(self, x, visible):
        return self.expand(self.attend(x, visible))


class Writer(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.past = Attend(source.self_attn, source.self_attn_layer_norm, lookahead=0)
        self.across = Attend(source.encoder_attn, source.encoder_attn_layer_norm)
        self.expand = Expand(source)
        self.masked = True

    def forward(self, x, visible, memory):
        visible = visible if self.masked else torch.ones_like(visible)
        return self.expand(self.across(self.past(x), visible, memory))


class Translator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.source_embed = Embed(reference.encoder, interleaved=bug == "sinusoids_interleaved")
        self.readers = nn.ModuleList(Reader(layer) for layer in reference.encoder.layers)
        self.target_embed = Embed(reference.decoder, scaled=bug != "embedding_unscaled")
        self.writers = nn.ModuleList(Writer(layer) for layer in reference.decoder.layers)
        self.logits = linear(reference.lm_head.weight, reference.final_logits_bias[0])

    def forward(self, source, target):
        memory, visible = self.source_embed(source), (source != PADDING)[:, None, None]
        for reader in self.readers:
            memory = reader(memory, visible)
        x = self.target_embed(target)
        for writer in self.writers:
            x = writer(x, visible, memory)
        return self.logits(x).transpose(0, 1)


def make_port(reference, bug):
    port = Translator(reference, bug)
    if bug == "gelu_for_swish":
        port.readers[1].expand.activation = functional.gelu
    if bug == "sees_next_token":
        port.writers[0].past.lookahead = 1
    if bug == "source_padding_attended":
        port.writers[1].masked = False
    if bug == "self_attention_bias":
        port.writers[1].across.out.bias = own(reference.decoder.layers[1].self_attn.out_proj.bias)
    if bug == "one_percent":
        scale_output(port.writers[0].across.key_value, 1.01)
    if bug == "one_channel":
        scale_channel(port.readers[0].expand.down, 30, 1.3)
    return port.eval()


def make_inputs():
    random = generator(1907)
    source = torch.randint(PADDING, (2, 17), generator=random)
    target = torch.randint(PADDING, (2, 13), generator=random)
    source[1, 12:], target[:, 0] = PADDING, PADDING
    return [source, target]


PORT = Port(
    "marian",
    lambda: seeded(Reference, 907),
    make_port,
    make_inputs,
    {
        "sinusoids_interleaved": Bug("source_embed", "Sines and cosines alternate, not in halves."),
        "one_channel": Bug("readers.0.expand.down", "Output channel 30 is 30% too large."),
        "gelu_for_swish": Bug("readers.1.expand", "The activation is GELU, not swish."),
        "embedding_unscaled": Bug("target_embed.words", "The embedding's scale is not folded in."),
        "sees_next_token": Bug("writers.0.past", "The causal mask lets one later token through."),
        "one_percent": Bug("writers.0.across.key_value", "The output is 1% too large."),
        "source_padding_attended": Bug(
            "writers.1", "It gives cross-attention a mask that hides nothing."
        ),
        "self_attention_bias": Bug("writers.1.across.out", "It has the self-attention's bias."),
    },
)
