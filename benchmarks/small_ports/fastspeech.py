"""A FastSpeech whose port convolves with linear layers and expands phonemes by gathering."""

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

PHONEMES, FRAMES, WIDTH, HIDDEN, HEADS, HEAD, MELS = 60, 32, 48, 96, 2, 24, 20


def sinusoids():
    angles = torch.arange(FRAMES)[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class MultiHeadAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.w_qs = nn.Linear(WIDTH, WIDTH)
        self.w_ks = nn.Linear(WIDTH, WIDTH)
        self.w_vs = nn.Linear(WIDTH, WIDTH)
        self.fc = nn.Linear(WIDTH, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, padding):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.w_qs, self.w_ks, self.w_vs)
        )
        scores = (query @ key.mT / HEAD**0.5).masked_fill(padding[:, None, None], -torch.inf)
        return self.layer_norm(self.fc((scores.softmax(-1) @ value).transpose(1, 2).flatten(2)) + x)


class ConvFeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w_1 = nn.Conv1d(WIDTH, HIDDEN, 3, padding=1)
        self.w_2 = nn.Conv1d(HIDDEN, WIDTH, 3, padding=1)
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.layer_norm(self.w_2(self.w_1(x.mT).relu()).mT + x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.slf_attn = MultiHeadAttention()
        self.pos_ffn = ConvFeedForward()

    def forward(self, x, padding):
        x = self.slf_attn(x, padding).masked_fill(padding[..., None], 0)
        return self.pos_ffn(x).masked_fill(padding[..., None], 0)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("position_enc", sinusoids())
        self.layer_stack = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, padding):
        x = x + self.position_enc[: x.shape[1]]
        for layer in self.layer_stack:
            x = layer(x, padding)
        return x


class DurationPredictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1d_1 = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.layer_norm_1 = nn.LayerNorm(WIDTH)
        self.conv1d_2 = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.layer_norm_2 = nn.LayerNorm(WIDTH)
        self.linear_layer = nn.Linear(WIDTH, 1)

    def forward(self, x):
        x = self.layer_norm_1(self.conv1d_1(x.mT).mT.relu())
        x = self.layer_norm_2(self.conv1d_2(x.mT).mT.relu())
        return self.linear_layer(x).squeeze(-1)


class LengthRegulator(nn.Module):
    """Repeats each phoneme for its duration, and pads or cuts the result to a fixed length."""

    def __init__(self):
        super().__init__()
        self.duration_predictor = DurationPredictor()

    def forward(self, x, padding):
        durations = (self.duration_predictor(x).exp() - 1).round().clamp(min=0).long()
        durations = durations.masked_fill(padding, 0)
        rows = [row.repeat_interleave(counts, 0) for row, counts in zip(x, durations, strict=True)]
        frames = torch.stack([functional.pad(row, (0, 0, 0, FRAMES - len(row))) for row in rows])
        return frames, torch.arange(FRAMES) >= durations.sum(1, keepdim=True)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.src_word_emb = nn.Embedding(PHONEMES, WIDTH)
        self.encoder = Stack()
        self.length_regulator = LengthRegulator()
        self.decoder = Stack()
        self.mel_linear = nn.Linear(WIDTH, MELS)

    def forward(self, phonemes):
        padding = phonemes == 0
        x = self.encoder(self.src_word_emb(phonemes), padding)
        return self.mel_linear(self.decoder(*self.length_regulator(x, padding)))


@torch.no_grad()
def make_reference():
    """Seeded weights, with embeddings of unit size and durations of about two frames."""
    reference = seeded(Reference, 708)
    reference.src_word_emb.weight *= 20
    last = reference.length_regulator.duration_predictor.linear_layer
    last.weight *= 0.3
    last.bias.fill_(1.1)
    return reference


class Window(nn.Module):
    """A convolution of three taps, as a linear layer on neighbouring steps side by side."""

    def __init__(self, source):
        super().__init__()
        self.project = linear(source.weight.mT.flatten(1), source.bias)
        self.margins = (1, 1)

    def forward(self, x):
        x = functional.pad(x, (0, 0, *self.margins))
        return self.project(torch.cat([x[:, :-2], x[:, 1:-1], x[:, 2:]], -1))


class Layer(nn.Module):
    def __init__(self, source):
        super().__init__()
        attention, feed = source.slf_attn, source.pos_ffn
        parts = [attention.w_qs, attention.w_ks, attention.w_vs]
        self.fused = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.out = copy_linear(attention.fc)
        self.first_norm = copy_layer_norm(attention.layer_norm)
        self.up, self.down = Window(feed.w_1), Window(feed.w_2)
        self.second_norm = copy_layer_norm(feed.layer_norm)
        self.clear_padding = True

    def forward(self, x, keep):
        heads = self.fused(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, keep[:, None, None])
        x = self.first_norm(x + self.out(mixed.transpose(1, 2).flatten(2)))
        if self.clear_padding:
            x = x * keep[..., None]
        return self.second_norm(x + self.down(self.up(x).relu())) * keep[..., None]


class AddPlaces(nn.Module):
    def __init__(self, halves=False):
        super().__init__()
        table = sinusoids()
        self.register_buffer(
            "table", torch.cat([table[:, ::2], table[:, 1::2]], 1) if halves else table
        )

    def forward(self, x):
        return x + self.table[: x.shape[1]]


class Timing(nn.Module):
    """Gives the number of frames of each phoneme."""

    def __init__(self, source, bug):
        super().__init__()
        self.log_frames = nn.Sequential(
            Window(source.conv1d_1),
            nn.ReLU(),
            copy_layer_norm(source.layer_norm_1),
            Window(source.conv1d_2),
            nn.ReLU(),
            copy_layer_norm(source.layer_norm_2),
            copy_linear(source.linear_layer),
        )
        self.whole = torch.trunc if bug == "durations_truncated" else torch.round

    def forward(self, x, keep):
        return self.whole(self.log_frames(x)[..., 0].float().expm1()).clamp(min=0).long() * keep


class Stretch(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.right = bug != "boundaries_off_by_one"

    def forward(self, x, durations):
        ends, frames = durations.cumsum(1), torch.arange(FRAMES).repeat(len(x), 1)
        owner = torch.searchsorted(ends, frames, right=self.right).clamp(max=x.shape[1] - 1)
        keep = frames < ends[:, -1:]
        return x.take_along_dim(owner[..., None], 1) * keep[..., None], keep


class Synthesiser(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.symbols = copy_embedding(reference.src_word_emb)
        self.text_places = AddPlaces()
        self.text = nn.ModuleList(map(Layer, reference.encoder.layer_stack))
        self.timing = Timing(reference.length_regulator.duration_predictor, bug)
        self.stretch = Stretch(bug)
        self.audio_places = AddPlaces(halves=bug == "sinusoids_in_halves")
        self.audio = nn.ModuleList(map(Layer, reference.decoder.layer_stack))
        self.mels = copy_linear(reference.mel_linear)

    def forward(self, phonemes):
        x, keep = self.text_places(self.symbols(phonemes)), phonemes != 0
        for layer in self.text:
            x = layer(x, keep)
        x, keep = self.stretch(x, self.timing(x, keep))
        x = self.audio_places(x)
        for layer in self.audio:
            x = layer(x, keep)
        return self.mels(x)


def make_port(reference, bug):
    port = Synthesiser(reference, bug)
    if bug == "kernel_layout":
        source = reference.encoder.layer_stack[0].pos_ffn.w_2
        port.text[0].down.project = linear(source.weight.flatten(1), source.bias)
    if bug == "padding_not_cleared":
        port.text[1].clear_padding = False
    if bug == "causal_padding":
        port.audio[1].up.margins = (2, 0)
    if bug == "one_percent":
        scale_output(port.audio[0].out, 1.01)
    if bug == "one_channel":
        scale_channel(port.text[1].up.project, 55, 0.7)
    return port.eval()


def make_inputs():
    phonemes = torch.randint(1, PHONEMES, (2, 12), generator=generator(1708))
    phonemes[1, 9:] = 0
    return [phonemes]


PORT = Port(
    "fastspeech",
    make_reference,
    make_port,
    make_inputs,
    {
        "kernel_layout": Bug("text.0.down.project", "The kernel is flattened with taps last."),
        "padding_not_cleared": Bug("text.1", "Padded steps reach the convolution."),
        "one_channel": Bug("text.1.up.project", "Output channel 55 is 30% too small."),
        "durations_truncated": Bug("timing", "Durations are truncated, not rounded."),
        "boundaries_off_by_one": Bug("stretch", "Every phoneme ends one frame late."),
        "sinusoids_in_halves": Bug("audio_places", "Sines and cosines are not interleaved."),
        "one_percent": Bug("audio.0.out", "The output is 1% too large."),
        "causal_padding": Bug("audio.1.up", "The convolution pads only on the left."),
    },
)
