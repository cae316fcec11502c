"""A SpeechT5 for text to speech whose port gathers relative scores and folds its batch norms."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import Intermediate
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 48, 4, 12, 96, 60
MELS, UNITS, SPEAKER, REDUCTION, REACH, KERNEL = 20, 32, 16, 2, 6, 5


class ScaledPositionalEncoding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(32)[:, None] * 1e4 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.alpha = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.alpha * self.pe[: x.shape[1]]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(
        self, x: Tensor, context: Tensor, relative: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        parts = (self.q_proj(x) * HEAD_SIZE**-0.5, self.k_proj(context), self.v_proj(context))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        scores = q @ k.mT
        if relative is not None:
            scores = scores + torch.einsum("bhid,ijd->bhij", q, relative)
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return self.out_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.intermediate, self.output_dense = Intermediate(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_dense(self.intermediate(x))


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.feed_forward, self.final_layer_norm = Dense(), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, relative: Tensor) -> Tensor:
        x = self.layer_norm(x + self.attention(x, x, relative))
        return self.final_layer_norm(x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.encode_positions, self.layer_norm = ScaledPositionalEncoding(), nn.LayerNorm(WIDTH)
        self.pe_k = nn.Embedding(2 * REACH, HEAD_SIZE)
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.layer_norm(self.encode_positions(self.embed_tokens(tokens)))
        places = torch.arange(tokens.shape[1])
        relative = self.pe_k((places[:, None] - places).clamp(-REACH, REACH - 1) + REACH)
        for layer in self.layers:
            x = layer(x, relative)
        return x


class DecoderPrenet(nn.Module):
    """Without the dropout that the original keeps at inference."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(MELS, UNITS), nn.Linear(UNITS, UNITS)])
        self.final_layer = nn.Linear(UNITS, WIDTH)
        self.encode_positions = ScaledPositionalEncoding()
        self.speaker_embeds_layer = nn.Linear(WIDTH + SPEAKER, WIDTH)

    def forward(self, x: Tensor, speaker: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu()
        x = self.encode_positions(self.final_layer(x))
        speaker = functional.normalize(speaker)[:, None].expand(-1, x.shape[1], -1)
        return self.speaker_embeds_layer(torch.cat([x, speaker], -1)).relu()


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.feed_forward, self.final_layer_norm = Dense(), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.self_attn_layer_norm(x + self.self_attn(x, x, causal=True))
        x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, memory))
        return self.final_layer_norm(x + self.feed_forward(x))


class BatchNormConvLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, last: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, KERNEL, padding=KERNEL // 2, bias=False)
        self.batch_norm = nn.BatchNorm1d(outputs)
        self.activation = nn.Identity() if last else nn.Tanh()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.batch_norm(self.conv(x)))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.prenet = Encoder(), DecoderPrenet()
        self.decoder = nn.ModuleList(DecoderLayer() for _ in range(2))
        self.feat_out = nn.Linear(WIDTH, MELS * REDUCTION)
        self.postnet = nn.Sequential(
            BatchNormConvLayer(MELS, UNITS),
            BatchNormConvLayer(UNITS, UNITS),
            BatchNormConvLayer(UNITS, MELS, last=True),
        )

    def forward(self, tokens: Tensor, frames: Tensor, speaker: Tensor) -> Tensor:
        memory, x = self.encoder(tokens), self.prenet(frames, speaker)
        for layer in self.decoder:
            x = layer(x, memory)
        x = self.feat_out(x).view(len(x), -1, MELS)
        return x + self.postnet(x.mT).mT


@torch.no_grad()
def make_reference() -> Reference:
    model, source = seeded(Reference, 13701), generator(13702)
    model.encoder.embed_tokens.weight *= 12
    model.encoder.pe_k.weight *= 12
    model.encoder.encode_positions.alpha.fill_(0.7)
    model.prenet.encode_positions.alpha.fill_(1.2)
    for layer in model.postnet:  # `seeded` does not take one-dimensional batch norms for norms.
        layer.batch_norm.weight.uniform_(0.6, 1.4, generator=source)
        layer.batch_norm.running_mean.normal_(0, 0.2, generator=source)
        layer.batch_norm.running_var.uniform_(0.3, 1.2, generator=source)
    return model


class Places(nn.Module):
    def __init__(self, source: ScaledPositionalEncoding) -> None:
        super().__init__()
        self.table = own(source.alpha * source.pe)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table[: x.shape[1]]


class Offsets(nn.Module):
    """Scores each query against every distance, then picks the distance of each key."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table, self.sign = own(table.T * HEAD_SIZE**-0.5), 1

    def forward(self, q: Tensor) -> Tensor:
        places = torch.arange(q.shape[2])
        rows = (self.sign * (places[:, None] - places) + REACH).clamp(0, 2 * REACH - 1)
        return (q @ self.table).gather(-1, rows.expand(*q.shape[:2], -1, -1))


class Attend(nn.Module):
    def __init__(
        self,
        source: Attention,
        norm: nn.LayerNorm,
        table: Tensor | None = None,
        causal: bool = False,
    ) -> None:
        super().__init__()
        key, value = source.k_proj, source.v_proj
        self.query = copy_linear(source.q_proj)
        self.pairs = linear(
            torch.cat([key.weight, value.weight]), torch.cat([key.bias, value.bias])
        )
        self.offsets, self.causal = None if table is None else Offsets(table), causal
        self.out, self.norm = copy_linear(source.out_proj), copy_layer_norm(norm)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        parts = (self.query(x), *self.pairs(x if context is None else context).chunk(2, -1))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        bias = None if self.offsets is None else self.offsets(q)
        mixed = functional.scaled_dot_product_attention(q, k, v, bias, is_causal=self.causal)
        return self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))


class Widen(nn.Module):
    def __init__(self, source: EncoderLayer | DecoderLayer) -> None:
        super().__init__()
        self.up = copy_linear(source.feed_forward.intermediate.dense)
        self.down = copy_linear(source.feed_forward.output_dense)
        self.norm = copy_layer_norm(source.final_layer_norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.down(functional.gelu(self.up(x))))


class Voice(nn.Module):
    """Projects the speaker once, where the reference joins it to every frame."""

    def __init__(self, source: nn.Linear, bug: str | None) -> None:
        super().__init__()
        self.frame = linear(source.weight[:, :WIDTH], source.bias)
        self.speaker = linear(source.weight[:, WIDTH:])
        self.unit_length = bug != "speaker_not_normalised"

    def forward(self, x: Tensor, speaker: Tensor) -> Tensor:
        if self.unit_length:
            speaker = speaker / speaker.norm(dim=-1, keepdim=True)
        return (self.frame(x) + self.speaker(speaker)[:, None]).relu()


class Speak(nn.Module):
    def __init__(self, source: DecoderLayer) -> None:
        super().__init__()
        self.past = Attend(source.self_attn, source.self_attn_layer_norm, causal=True)
        self.text = Attend(source.encoder_attn, source.encoder_attn_layer_norm)
        self.widen = Widen(source)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        return self.widen(self.text(self.past(x), text))


class Smooth(nn.Module):
    def __init__(self, source: BatchNormConvLayer) -> None:
        super().__init__()
        gain, shift = gain_and_shift(source.batch_norm)
        self.kernel, self.shift = own(source.conv.weight * gain[:, None, None]), own(shift)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv1d(x.mT, self.kernel, self.shift, padding="same").mT


class Polish(nn.Module):
    def __init__(self, source: nn.Sequential, bug: str | None) -> None:
        super().__init__()
        self.filters, self.squash_last = nn.ModuleList(map(Smooth, source)), bug == "last_tanh"

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = self.filters
        change = third(second(first(x).tanh()).tanh())
        return x + (change.tanh() if self.squash_last else change)


class Synthesiser(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        encoder, prenet = reference.encoder, reference.prenet
        self.letters = nn.Sequential(
            copy_embedding(encoder.embed_tokens),
            Places(encoder.encode_positions),
            copy_layer_norm(encoder.layer_norm),
        )
        self.read = nn.Sequential()
        for layer in encoder.layers:
            self.read.append(Attend(layer.attention, layer.layer_norm, encoder.pe_k.weight))
            self.read.append(Widen(layer))
        first, second, third = map(copy_linear, (*prenet.layers, prenet.final_layer))
        self.listen = nn.Sequential(
            first, nn.ReLU(), second, nn.ReLU(), third, Places(prenet.encode_positions)
        )
        self.voice = Voice(prenet.speaker_embeds_layer, bug)
        self.speak = nn.ModuleList(map(Speak, reference.decoder))
        self.frames, self.polish = copy_linear(reference.feat_out), Polish(reference.postnet, bug)
        self.frames_last = bug == "frames_unpacked_wrongly"

    def forward(self, tokens: Tensor, frames: Tensor, speaker: Tensor) -> Tensor:
        text, x = self.read(self.letters(tokens)), self.voice(self.listen(frames), speaker)
        for layer in self.speak:
            x = layer(x, text)
        x = self.frames(x)
        if self.frames_last:
            x = x.unflatten(-1, (MELS, REDUCTION)).mT
        return self.polish(x.reshape(len(x), -1, MELS))


def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Synthesiser(reference, bug)
    if bug == "distances_reversed":
        port.read[0].offsets.sign = port.read[2].offsets.sign = -1
    if bug == "alpha_not_loaded":
        port.listen[5].table = own(reference.prenet.encode_positions.pe)
    if bug == "causal_over_text":
        port.speak[1].text.causal = True
    if bug == "output_bias_lost":
        port.read[3].down.bias = None
    if bug == "mean_not_folded":
        port.polish.filters[1].shift = own(reference.postnet[1].batch_norm.bias)
    return port.eval()


def make_inputs() -> list[Tensor]:
    source = generator(14701)
    return [
        torch.randint(VOCABULARY, (2, 15), generator=source),
        torch.randn(2, 11, MELS, generator=source),
        torch.randn(2, SPEAKER, generator=source),
    ]


PORT = Port(
    "speecht5",
    make_reference,
    make_port,
    make_inputs,
    {
        "distances_reversed": Bug(
            "read.0.offsets", "Distances are key minus query, not the reverse."
        ),
        "output_bias_lost": Bug("read.3.down", "The bias is missing."),
        "alpha_not_loaded": Bug("listen.5", "The positions are scaled by 1, not the learned 1.2."),
        "speaker_not_normalised": Bug("voice", "The speaker's vector is not made of unit length."),
        "causal_over_text": Bug("speak.1.text", "The attention to the text has a causal mask."),
        "frames_unpacked_wrongly": Bug("", "Each step's two frames are read as interleaved."),
        "mean_not_folded": Bug("polish.filters.1", "The norm's running mean is not folded in."),
        "last_tanh": Bug("polish", "The last convolution is followed by a tanh too."),
    },
)
