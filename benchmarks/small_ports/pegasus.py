"""A Pegasus whose port fuses projections and prepares all cross-attention inputs at once."""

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

VOCABULARY, WIDTH, HEAD, HIDDEN, DEPTH, POSITIONS, PAD = 110, 48, 12, 128, 2, 32, 0


class SinusoidalPositions(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(POSITIONS)[:, None] / 1e4 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("weight", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, tokens):
        return self.weight[torch.arange(tokens.shape[1])]


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.v_proj, self.out_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, context, hidden):
        scores = heads(self.q_proj(x) * HEAD**-0.5) @ heads(self.k_proj(context)).mT
        mixed = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ heads(self.v_proj(context))
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, cross):
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.self_attn = Attention()
        if cross:
            self.encoder_attn_layer_norm = nn.LayerNorm(WIDTH)
            self.encoder_attn = Attention()
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, HIDDEN)
        self.activation_fn = nn.ReLU()
        self.fc2 = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x, hidden, memory, padding):
        normed = self.self_attn_layer_norm(x)
        x = x + self.self_attn(normed, normed, hidden)
        if memory is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), memory, padding)
        return x + self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(x))))


class Stack(nn.Module):
    def __init__(self, shared, cross):
        super().__init__()
        self.embed_tokens = shared
        self.embed_positions = SinusoidalPositions()
        self.layers = nn.ModuleList(Layer(cross) for _ in range(DEPTH))
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens, hidden, memory=None, padding=None):
        x = self.embed_tokens(tokens) * WIDTH**0.5 + self.embed_positions(tokens)
        for layer in self.layers:
            x = layer(x, hidden, memory, padding)
        return self.layer_norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder, self.decoder = Stack(shared, cross=False), Stack(shared, cross=True)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = shared.weight
        self.final_logits_bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, article, summary):
        padding = (article == PAD)[:, None, None]
        future = torch.ones(summary.shape[1], summary.shape[1], dtype=torch.bool).triu(1)
        x = self.decoder(summary, future, self.encoder(article, padding), padding)
        return self.lm_head(x) + self.final_logits_bias


def stacked(*layers):
    return linear(
        torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    )


class Waves(nn.Module):
    """Adds sines and cosines of the position."""

    def __init__(self, start, interleaved):
        super().__init__()
        self.start, self.axis = start, 2 if interleaved else 1

    def forward(self, x):
        rates = torch.logspace(0, -4, WIDTH // 2 + 1)[:-1]
        angles = torch.outer(torch.arange(x.shape[1]) + self.start, rates)
        return x + torch.stack([angles.sin(), angles.cos()], self.axis).flatten(1).to(x.dtype)


def entrance(source, start=0, interleaved=False):
    table = own(source.embed_tokens.weight * WIDTH**0.5)
    return nn.Sequential(
        nn.Embedding.from_pretrained(table, freeze=False), Waves(start, interleaved)
    )


def attend(parts, **options):
    mixed = functional.scaled_dot_product_attention(*map(heads, parts), **options)
    return mixed.transpose(1, 2).flatten(2)


class Within(nn.Module):
    """Self-attention, which is causal when it is given no mask."""

    def __init__(self, layer):
        super().__init__()
        source = layer.self_attn
        self.norm = copy_layer_norm(layer.self_attn_layer_norm)
        self.packed = stacked(source.q_proj, source.k_proj, source.v_proj)
        self.out = copy_linear(source.out_proj)

    def forward(self, x, visible=None):
        parts = self.packed(self.norm(x)).chunk(3, -1)
        return x + self.out(attend(parts, attn_mask=visible, is_causal=visible is None))


class Across(nn.Module):
    def __init__(self, layer, additive_mask):
        super().__init__()
        self.norm = copy_layer_norm(layer.encoder_attn_layer_norm)
        self.query = copy_linear(layer.encoder_attn.q_proj)
        self.out = copy_linear(layer.encoder_attn.out_proj)
        self.additive_mask = additive_mask

    def forward(self, x, memory, visible):
        mask = visible.to(x.dtype) if self.additive_mask else visible
        parts = self.query(self.norm(x)), *memory.chunk(2, -1)
        return x + self.out(attend(parts, attn_mask=mask))


class Think(nn.Module):
    def __init__(self, layer, activation=functional.relu):
        super().__init__()
        self.norm = copy_layer_norm(layer.final_layer_norm)
        self.up, self.down = copy_linear(layer.fc1), copy_linear(layer.fc2)
        self.activation = activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(self.norm(x))))


class Reader(nn.Module):
    """Encodes the article and gives the keys and values for every decoder layer."""

    def __init__(self, reference, bug):
        super().__init__()
        source = reference.encoder
        self.enter = entrance(source, interleaved=bug == "waves_interleaved")
        self.within = nn.ModuleList(Within(layer) for layer in source.layers)
        self.think = nn.ModuleList(Think(layer) for layer in source.layers)
        owner = reference.decoder if bug == "decoder_norm_in_encoder" else source
        self.norm = copy_layer_norm(owner.layer_norm)
        crosses = [layer.encoder_attn for layer in reference.decoder.layers]
        self.memory = stacked(*(part for cross in crosses for part in (cross.k_proj, cross.v_proj)))

    def forward(self, article, visible):
        x = self.enter(article)
        for within, think in zip(self.within, self.think, strict=True):
            x = think(within(x, visible))
        return self.memory(self.norm(x))


class Step(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        self.within = Within(layer)
        self.across = Across(layer, bug == "mask_added" and index == 0)
        smooth = bug == "gelu_for_relu" and index == 1
        self.think = Think(layer, functional.gelu if smooth else functional.relu)

    def forward(self, x, memory, visible):
        return self.think(self.across(self.within(x), memory, visible))


class Writer(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.decoder
        self.enter = entrance(source, start=2 if bug == "position_offset" else 0)
        self.steps = nn.ModuleList(
            Step(layer, index, bug) for index, layer in enumerate(source.layers)
        )
        self.norm = copy_layer_norm(source.layer_norm)
        self.words = linear(reference.lm_head.weight, reference.final_logits_bias)
        self.one_memory = bug == "first_memory_reused"

    def forward(self, summary, memory, visible):
        x, memories = self.enter(summary), memory.chunk(DEPTH, -1)
        for index, step in enumerate(self.steps):
            x = step(x, memories[0 if self.one_memory else index], visible)
        return self.words(self.norm(x))


class Summarizer(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.reader, self.writer = Reader(reference, bug), Writer(reference, bug)

    def forward(self, article, summary):
        visible = (article != PAD)[:, None, None]
        return self.writer(summary, self.reader(article, visible), visible)


def make_port(reference, bug):
    port = Summarizer(reference, bug)
    if bug == "one_percent":
        scale_output(port.reader.think[1].up, 1.01)
    if bug == "one_channel":
        scale_channel(port.writer.steps[1].across.query, 30, 0.7)
    return port.eval()


def make_inputs():
    source = generator(908)
    article = torch.randint(2, VOCABULARY, (2, 20), generator=source)
    summary = torch.randint(2, VOCABULARY, (2, 13), generator=source)
    article[1, 15:], summary[:, 0] = PAD, PAD
    return [article, summary]


PORT = Port(
    "pegasus",
    lambda: seeded(Reference, 808),
    make_port,
    make_inputs,
    {
        "waves_interleaved": Bug("reader.enter.1", "Sines and cosines alternate, not in halves."),
        "one_percent": Bug("reader.think.1.up", "The output is 1% too large."),
        "decoder_norm_in_encoder": Bug("reader.norm", "It has the decoder's last norm's weights."),
        "position_offset": Bug("writer.enter.1", "Positions start at 2, not 0."),
        "mask_added": Bug("writer.steps.0.across", "The mask is added as ones and zeros."),
        "first_memory_reused": Bug("writer", "Every layer gets the first one's keys and values."),
        "one_channel": Bug("writer.steps.1.across.query", "Output channel 30 is 30% too small."),
        "gelu_for_relu": Bug("writer.steps.1.think", "The activation is GELU, not ReLU."),
    },
)
