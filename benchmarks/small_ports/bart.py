"""BART, ported with the time axis first, fused projections and the query scale folded in."""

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
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, HEAD, DEPTH, PAD, OFFSET = 110, 48, 4, 12, 3, 1, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, context, blocked):
        parts = self.q_proj(x) * HEAD**-0.5, self.k_proj(context), self.v_proj(context)
        query, key, value = (part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in parts)
        weights = (query @ key.mT).masked_fill(blocked, -math.inf).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.self_attn = Attention()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        if decoder:
            self.encoder_attn = Attention()
            self.encoder_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.activation_fn = nn.GELU()
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, blocked, memory, padding):
        x = self.self_attn_layer_norm(x + self.self_attn(x, x, blocked))
        if memory is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, memory, padding))
        return self.final_layer_norm(x + self.fc2(self.activation_fn(self.fc1(x))))


class Stack(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.embed_positions = nn.Embedding(32 + OFFSET, WIDTH)
        self.layernorm_embedding = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer(decoder) for _ in range(DEPTH))

    def forward(self, x, blocked, memory=None, padding=None):
        x = self.layernorm_embedding(x + self.embed_positions(torch.arange(x.shape[1]) + OFFSET))
        for layer in self.layers:
            x = layer(x, blocked, memory, padding)
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder = Stack(decoder=False)
        self.decoder = Stack(decoder=True)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.shared.weight
        self.final_logits_bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, source, target):
        padding = (source == PAD)[:, None, None]
        future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1)
        memory = self.encoder(self.shared(source), padding)
        x = self.decoder(self.shared(target), future, memory, padding)
        return self.lm_head(x) + self.final_logits_bias


def attend(query, key, value, **options):
    """Attention over (time, batch, width) tensors whose query is already scaled."""
    heads = (part.unflatten(-1, (HEADS, HEAD)).permute(1, 2, 0, 3) for part in (query, key, value))
    mixed = functional.scaled_dot_product_attention(*heads, scale=1.0, **options)
    return mixed.permute(2, 0, 1, 3).flatten(2)


class Embedder(nn.Module):
    def __init__(self, table, source, offset):
        super().__init__()
        self.words = copy_embedding(table)
        self.places = own(source.embed_positions.weight[offset:])
        self.norm = copy_layer_norm(source.layernorm_embedding)

    def forward(self, tokens):
        return self.norm(self.words(tokens.T) + self.places[: tokens.shape[1], None])


class SelfStep(nn.Module):
    def __init__(self, layer, scale_bias):
        super().__init__()
        source, scale = layer.self_attn, HEAD**-0.5
        query, key, value = source.q_proj, source.k_proj, source.v_proj
        self.inward = linear(
            torch.cat((query.weight * scale, key.weight, value.weight)),
            torch.cat((query.bias * (scale if scale_bias else 1), key.bias, value.bias)),
        )
        self.outward = copy_linear(source.out_proj)
        self.norm = copy_layer_norm(layer.self_attn_layer_norm)

    def forward(self, x, visible=None):
        parts = self.inward(x).chunk(3, -1)
        mixed = attend(*parts, attn_mask=visible, is_causal=visible is None)
        return self.norm(x + self.outward(mixed))


class CrossStep(nn.Module):
    def __init__(self, layer):
        super().__init__()
        source, scale = layer.encoder_attn, HEAD**-0.5
        key, value = source.k_proj, source.v_proj
        self.ask = linear(source.q_proj.weight * scale, source.q_proj.bias * scale)
        self.recall = linear(
            torch.cat((key.weight, value.weight)), torch.cat((key.bias, value.bias))
        )
        self.outward = copy_linear(source.out_proj)
        self.norm = copy_layer_norm(layer.encoder_attn_layer_norm)
        self.masked = True

    def forward(self, x, memory, visible):
        mask = visible if self.masked else None
        mixed = attend(self.ask(x), *self.recall(memory).chunk(2, -1), attn_mask=mask)
        return self.norm(x + self.outward(mixed))


class FeedStep(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.grow, self.shrink = copy_linear(layer.fc1), copy_linear(layer.fc2)
        self.norm = copy_layer_norm(layer.final_layer_norm)
        self.activation = functional.gelu

    def forward(self, x):
        return self.norm(x + self.shrink(self.activation(self.grow(x))))


class Translator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        offset = 0 if bug == "no_position_offset" else OFFSET
        self.source_input = Embedder(reference.shared, reference.encoder, OFFSET)
        self.target_input = Embedder(reference.shared, reference.decoder, offset)
        self.reader, self.writer = nn.ModuleList(), nn.ModuleList()
        for index, layer in enumerate(reference.encoder.layers):
            own_step = SelfStep(layer, not (bug == "query_bias_not_scaled" and index == 1))
            self.reader.append(nn.ModuleDict({"own": own_step, "feed": FeedStep(layer)}))
        for layer in reference.decoder.layers:
            steps = {
                "own": SelfStep(layer, True),
                "cross": CrossStep(layer),
                "feed": FeedStep(layer),
            }
            self.writer.append(nn.ModuleDict(steps))
        self.vocabulary = linear(reference.shared.weight, reference.final_logits_bias)
        self.output_scale = WIDTH**-0.5 if bug == "scaled_before_tied_head" else 1.0

    def forward(self, source, target):
        visible = (source != PAD)[:, None, None]
        memory = self.source_input(source)
        for steps in self.reader:
            memory = steps.feed(steps.own(memory, visible))
        x = self.target_input(target)
        for steps in self.writer:
            x = steps.feed(steps.cross(steps.own(x), memory, visible))
        return self.vocabulary(x.transpose(0, 1) * self.output_scale)


def make_port(reference, bug):
    port = Translator(reference, bug)
    if bug == "relu_for_gelu":
        port.reader[2].feed.activation = functional.relu
    if bug == "cross_attends_to_padding":
        port.writer[1].cross.masked = False
    if bug == "square_weight_transposed":
        source = reference.decoder.layers[2].self_attn.out_proj
        port.writer[2].own.outward = linear(source.weight.T, source.bias)
    if bug == "one_percent":
        scale_output(port.writer[0].cross.outward, 1.01)
    if bug == "one_channel":
        scale_channel(port.reader[0].feed.grow, 77, 1.3)
    return port.eval()


def make_inputs():
    source = torch.randint(3, VOCABULARY, (2, 17), generator=generator(403))
    source[1, 13:] = PAD
    return [source, torch.randint(3, VOCABULARY, (2, 13), generator=generator(503))]


PORT = Port(
    "bart",
    lambda: seeded(Reference, 303),
    make_port,
    make_inputs,
    {
        "one_channel": Bug("reader.0.feed.grow", "Output channel 77 is 30% too large."),
        "query_bias_not_scaled": Bug("reader.1.own.inward", "The query's bias is not scaled."),
        "relu_for_gelu": Bug("reader.2.feed", "The activation is ReLU, not GELU."),
        "no_position_offset": Bug("target_input", "Positions start at row 0, not row 2."),
        "one_percent": Bug("writer.0.cross.outward", "The output is 1% too large."),
        "cross_attends_to_padding": Bug("writer.1.cross", "The source's padding is not masked."),
        "square_weight_transposed": Bug("writer.2.own.outward", "The weight is transposed."),
        "scaled_before_tied_head": Bug("", "The head's input is scaled down, as in T5."),
    },
)
