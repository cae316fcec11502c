"""A BLIP captioner whose port cuts patches by reshaping and projects all image keys at once."""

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

VOCABULARY, IMAGE, PATCH, VISION, TEXT, HEADS, HIDDEN, DEPTH, EPS = (
    90,
    32,
    8,
    64,
    48,
    4,
    128,
    2,
    1e-12,
)


def attention(query, key, value, mask=0):
    query, key, value = (
        part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (query, key, value)
    )
    weights = (query @ key.mT / math.sqrt(query.shape[-1]) + mask).softmax(-1)
    return (weights @ value).transpose(1, 2).flatten(2)


class VisionEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.class_embedding = nn.Parameter(torch.zeros(1, 1, VISION))
        self.patch_embedding = nn.Conv2d(3, VISION, PATCH, PATCH)
        self.position_embedding = nn.Parameter(torch.zeros((IMAGE // PATCH) ** 2 + 1, VISION))

    def forward(self, images):
        x = self.patch_embedding(images).flatten(2).mT
        return (
            torch.cat([self.class_embedding.expand(len(x), -1, -1), x], 1) + self.position_embedding
        )


class VisionAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.projection = nn.Linear(VISION, 3 * VISION), nn.Linear(VISION, VISION)

    def forward(self, x):
        return self.projection(attention(*self.qkv(x).chunk(3, -1)))


class VisionLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm1, self.self_attn = nn.LayerNorm(VISION), VisionAttention()
        self.layer_norm2 = nn.LayerNorm(VISION)
        self.mlp = nn.Sequential(nn.Linear(VISION, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, VISION))

    def forward(self, x):
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class VisionModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = VisionEmbeddings()
        self.encoder = nn.Sequential(*(VisionLayer() for _ in range(DEPTH)))
        self.post_layernorm = nn.LayerNorm(VISION)

    def forward(self, images):
        return self.post_layernorm(self.encoder(self.embeddings(images)))


class TextEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, TEXT)
        self.position_embeddings = nn.Embedding(32, TEXT)
        self.LayerNorm = nn.LayerNorm(TEXT, EPS)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.LayerNorm(self.word_embeddings(tokens) + self.position_embeddings(places))


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(inputs, TEXT), nn.LayerNorm(TEXT, EPS)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class TextAttention(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.query = nn.Linear(TEXT, TEXT)
        self.key, self.value = nn.Linear(inputs, TEXT), nn.Linear(inputs, TEXT)
        self.output = Output(TEXT)

    def forward(self, x, context, mask=0):
        return self.output(
            attention(self.query(x), self.key(context), self.value(context), mask), x
        )


class TextLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.crossattention = TextAttention(TEXT), TextAttention(VISION)
        self.intermediate = nn.Sequential(nn.Linear(TEXT, HIDDEN), nn.GELU())
        self.output = Output(HIDDEN)

    def forward(self, x, image, mask):
        x = self.crossattention(self.attention(x, x, mask), image)
        return self.output(self.intermediate(x), x)


class TextDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = TextEmbeddings()
        self.layer = nn.ModuleList(TextLayer() for _ in range(DEPTH))
        self.transform = nn.Sequential(nn.Linear(TEXT, TEXT), nn.GELU(), nn.LayerNorm(TEXT, EPS))
        self.decoder = nn.Linear(TEXT, VOCABULARY)

    def forward(self, tokens, image):
        x = self.embeddings(tokens)
        mask = x.new_full((x.shape[1], x.shape[1]), -10000).triu(1)
        for layer in self.layer:
            x = layer(x, image, mask)
        return self.decoder(self.transform(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision_model, self.text_decoder = VisionModel(), TextDecoder()

    def forward(self, images, tokens):
        return self.text_decoder(tokens, self.vision_model(images))


def fused(layers):
    return linear(
        torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    )


def attend(*parts, causal=False):
    parts = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
    mixed = functional.scaled_dot_product_attention(*parts, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


class Patches(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        layer = source.patch_embedding
        weight = layer.weight if bug == "kernel_not_permuted" else layer.weight.permute(0, 2, 3, 1)
        self.project = linear(weight.flatten(1), layer.bias)
        self.summary = own(source.class_embedding + source.position_embedding[0])
        self.places = own(source.position_embedding[1:])

    def forward(self, images):
        cells = images.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH).permute(0, 2, 3, 4, 5, 1)
        x = self.project(cells.flatten(3).flatten(1, 2)) + self.places
        return torch.cat([self.summary.expand(len(x), -1, -1), x], 1)


class ImageUnit(nn.Module):
    def __init__(self, layer):
        super().__init__()
        source = layer.self_attn
        self.before = copy_layer_norm(layer.layer_norm1)
        self.queries, self.keys, self.values = map(
            linear, source.qkv.weight.chunk(3), source.qkv.bias.chunk(3)
        )
        self.merge, self.between = (
            copy_linear(source.projection),
            copy_layer_norm(layer.layer_norm2),
        )
        self.widen, self.narrow = copy_linear(layer.mlp[0]), copy_linear(layer.mlp[2])
        self.quick = False

    def forward(self, x):
        normed = self.before(x)
        x = x + self.merge(attend(self.queries(normed), self.keys(normed), self.values(normed)))
        wide = self.widen(self.between(x))
        return x + self.narrow(
            wide * (1.702 * wide).sigmoid() if self.quick else functional.gelu(wide)
        )


class Recall(nn.Module):
    """Attention to the words so far."""

    def __init__(self, source):
        super().__init__()
        self.project = fused([source.query, source.key, source.value])
        self.merge = copy_linear(source.output.dense)

    def forward(self, x):
        return self.merge(attend(*self.project(x).chunk(3, -1), causal=True))


class Look(nn.Module):
    """Attention to the image, whose keys and values are already projected."""

    def __init__(self, source):
        super().__init__()
        self.queries, self.merge = copy_linear(source.query), copy_linear(source.output.dense)
        self.causal = False

    def forward(self, x, memory):
        return self.merge(attend(self.queries(x), *memory.chunk(2, -1), causal=self.causal))


class WordUnit(nn.Module):
    def __init__(self, layer, wrong_norm):
        super().__init__()
        self.recall, self.look = Recall(layer.attention), Look(layer.crossattention)
        self.widen, self.narrow = (
            copy_linear(layer.intermediate[0]),
            copy_linear(layer.output.dense),
        )
        cross = layer.attention if wrong_norm else layer.crossattention
        self.norms = nn.ModuleList(
            copy_layer_norm(part.output.LayerNorm) for part in (layer.attention, cross, layer)
        )

    def forward(self, x, memory):
        x = self.norms[0](x + self.recall(x))
        x = self.norms[1](x + self.look(x, memory))
        return self.norms[2](x + self.narrow(functional.gelu(self.widen(x))))


class Captioner(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        vision, text = reference.vision_model, reference.text_decoder
        self.see = nn.Sequential(
            Patches(vision.embeddings, bug),
            *(ImageUnit(layer) for layer in vision.encoder),
            copy_layer_norm(vision.post_layernorm),
        )
        crosses = [layer.crossattention for layer in text.layer]
        self.memory = fused([part for cross in crosses for part in (cross.key, cross.value)])
        self.words = copy_embedding(text.embeddings.word_embeddings)
        self.places = own(text.embeddings.position_embeddings.weight)
        self.word_norm = copy_layer_norm(text.embeddings.LayerNorm)
        self.write = nn.ModuleList(
            WordUnit(layer, (bug, index) == ("wrong_norm_loaded", 1))
            for index, layer in enumerate(text.layer)
        )
        self.refine = copy_linear(text.transform[0])
        norm, last = text.transform[2], text.decoder
        shift = 0 if bug == "shift_not_folded" else last.weight @ norm.bias
        self.predict = linear(last.weight * norm.weight, last.bias + shift)
        self.first = 1 if bug == "class_token_dropped" else 0

    def forward(self, images, tokens):
        memories = self.memory(self.see(images)[:, self.first :]).chunk(DEPTH, -1)
        x = self.word_norm(self.words(tokens) + self.places[: tokens.shape[1]])
        for unit, memory in zip(self.write, memories, strict=True):
            x = unit(x, memory)
        return self.predict(
            functional.layer_norm(functional.gelu(self.refine(x)), (TEXT,), eps=EPS)
        )


def make_port(reference, bug):
    port = Captioner(reference, bug)
    if bug == "quick_gelu":
        port.see[2].quick = True
    if bug == "causal_cross_attention":
        port.write[0].look.causal = True
    if bug == "one_percent":
        scale_output(port.write[1].look.merge, 1.01)
    if bug == "one_channel":
        scale_channel(port.see[1].widen, 77, 0.7)
    return port.eval()


def make_inputs():
    source = generator(3104)
    images = torch.randn(2, 3, IMAGE, IMAGE, generator=source)
    return [images, torch.randint(VOCABULARY, (2, 12), generator=source)]


PORT = Port(
    "blip",
    lambda: seeded(Reference, 2104),
    make_port,
    make_inputs,
    {
        "kernel_not_permuted": Bug("see.0.project", "The kernel is flattened with channels first."),
        "one_channel": Bug("see.1.widen", "Output channel 77 is 30% too small."),
        "quick_gelu": Bug("see.2", "The activation is the sigmoid approximation of GELU."),
        "class_token_dropped": Bug("", "The decoder is not shown the image's class token."),
        "causal_cross_attention": Bug("write.0.look", "The causal mask is applied to the image."),
        "one_percent": Bug("write.1.look.merge", "The output is 1% too large."),
        "wrong_norm_loaded": Bug("write.1.norms.1", "It has the self-attention norm's weights."),
        "shift_not_folded": Bug("predict", "The last norm's shift is dropped in folding."),
    },
)
