"""The text encoder and inverse flow of VITS, ported channels-last with the flow's flips folded."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HIDDEN, LATENT, REACH, VOCABULARY, NOISE_SCALE = 32, 2, 64, 16, 4, 60, 0.667
HEAD_SIZE, HALF = WIDTH // HEADS, LATENT // 2


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


class MultiHeadAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_q, self.conv_k, self.conv_v, self.conv_o = (
            nn.Conv1d(WIDTH, WIDTH, 1) for _ in range(4)
        )
        self.emb_rel_k, self.emb_rel_v = (
            nn.Parameter(torch.zeros(2 * REACH + 1, HEAD_SIZE)) for _ in range(2)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, _, length = x.shape
        q, k, v = (
            layer(x).view(batch, HEADS, -1, length).mT
            for layer in (self.conv_q, self.conv_k, self.conv_v)
        )
        q = q / math.sqrt(HEAD_SIZE)
        keys, values = (
            functional.pad(table, (0, 0, length - REACH - 1, length - REACH - 1))
            for table in (self.emb_rel_k, self.emb_rel_v)
        )
        local = functional.pad(functional.pad(q @ keys.T, (0, 1)).flatten(2), (0, length - 1))
        local = local.view(batch, HEADS, length + 1, -1)[:, :, :length, length - 1 :]
        pairs = mask[:, :, None] * mask[..., None]
        weights = (q @ k.mT + local).masked_fill(pairs == 0, -1e4).softmax(-1)
        skewed = functional.pad(functional.pad(weights, (0, length - 1)).flatten(2), (length, 0))
        mixed = weights @ v + skewed.view(batch, HEADS, length, -1)[..., 1:] @ values
        return self.conv_o(mixed.mT.reshape(x.shape))


class FFN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_1, self.conv_2 = (
            nn.Conv1d(WIDTH, HIDDEN, 3, 1, 1),
            nn.Conv1d(HIDDEN, WIDTH, 3, 1, 1),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.conv_2(self.conv_1(x * mask).relu() * mask) * mask


class TextEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.emb = nn.Embedding(VOCABULARY, WIDTH)
        self.attn_layers = nn.ModuleList(MultiHeadAttention() for _ in range(2))
        self.norm_layers_1 = nn.ModuleList(LayerNorm(WIDTH) for _ in range(2))
        self.ffn_layers = nn.ModuleList(FFN() for _ in range(2))
        self.norm_layers_2 = nn.ModuleList(LayerNorm(WIDTH) for _ in range(2))
        self.proj = nn.Conv1d(WIDTH, 2 * LATENT, 1)

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        x = self.emb(tokens).mT * math.sqrt(WIDTH) * mask
        for i in range(2):
            x = self.norm_layers_1[i](x + self.attn_layers[i](x, mask))
            x = self.norm_layers_2[i](x + self.ffn_layers[i](x, mask))
        return (self.proj(x * mask) * mask).chunk(2, 1)


class NormedConv(nn.Module):
    """A convolution under weight normalisation."""

    def __init__(self, outputs: int, size: int) -> None:
        super().__init__()
        self.weight_v = nn.Parameter(torch.zeros(outputs, WIDTH, size))
        self.weight_g = nn.Parameter(torch.zeros(outputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight_g * self.weight_v / self.weight_v.norm(dim=(1, 2), keepdim=True)
        return functional.conv1d(x, weight, self.bias, padding="same")


class WaveNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_layers = nn.ModuleList(NormedConv(2 * WIDTH, 5) for _ in range(2))
        self.res_skip_layers = nn.ModuleList([NormedConv(2 * WIDTH, 1), NormedConv(WIDTH, 1)])

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        output = torch.zeros_like(x)
        for layer, res_skip in zip(self.in_layers, self.res_skip_layers, strict=True):
            signal, gate = layer(x).chunk(2, 1)
            both = res_skip(signal.tanh() * gate.sigmoid())
            if both.shape[1] > WIDTH:
                x = (x + both[:, :WIDTH]) * mask
            output = output + both[:, -WIDTH:]
        return output * mask


class ResidualCouplingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pre, self.enc, self.post = (
            nn.Conv1d(HALF, WIDTH, 1),
            WaveNet(),
            nn.Conv1d(WIDTH, HALF, 1),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        mean = self.post(self.enc(self.pre(first) * mask, mask)) * mask
        return torch.cat([first, (second - mean) * mask], 1)


class Reference(nn.Module):
    """Each token lasts one frame, so there is no duration predictor."""

    def __init__(self) -> None:
        super().__init__()
        self.enc_p = TextEncoder()
        self.flows = nn.ModuleList(ResidualCouplingLayer() for _ in range(2))

    def forward(self, tokens: Tensor, lengths: Tensor, noise: Tensor) -> Tensor:
        mask = (torch.arange(tokens.shape[1]) < lengths[:, None, None]).to(noise.dtype)
        mean, log_scale = self.enc_p(tokens, mask)
        x = (mean + noise * log_scale.exp() * NOISE_SCALE) * mask
        for flow in reversed(self.flows):
            x = flow(x.flip(1), mask)
        return x


@torch.no_grad()
def make_reference() -> Reference:
    model, random = seeded(Reference, 13051), generator(13052)
    model.enc_p.emb.weight *= 3.5  # VITS initialises it with a deviation of WIDTH ** -0.5.
    model.enc_p.proj.weight[LATENT:] *= 0.3
    for module in model.modules():
        if isinstance(module, NormedConv):
            module.weight_g.uniform_(0.7, 1.4, generator=random)
    return model


class Taps(nn.Module):
    """A convolution over time, as one product with the stacked neighbours of each frame."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.matrix, self.bias, self.size = own(weight.flatten(1).T), own(bias), weight.shape[2]
        self.before = self.size // 2

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (0, 0, self.before, self.size - 1 - self.before))
        return x.unfold(1, self.size, 1).flatten(2) @ self.matrix + self.bias


class RelativeAttention(nn.Module):
    def __init__(self, source: MultiHeadAttention, index: int, bug: str | None) -> None:
        super().__init__()
        parts = (source.conv_q, source.conv_k, source.conv_v)
        self.qkv = linear(
            torch.cat([part.weight[..., 0] for part in parts]),
            torch.cat([part.bias for part in parts]),
        )
        self.out = linear(source.conv_o.weight[..., 0], source.conv_o.bias)
        self.key_table, self.value_table = own(source.emb_rel_k), own(source.emb_rel_v)
        self.clip = bug == "far_offsets_clipped"
        self.plain_values = bug == "relative_values_forgotten" and index == 1

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        offsets = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]
        keys, values = (
            table[offsets.clamp(-REACH, REACH) + REACH]
            for table in (self.key_table, self.value_table)
        )
        if not self.clip:
            keys, values = (part * (offsets.abs() <= REACH)[..., None] for part in (keys, values))
        scores = (q @ k.mT + torch.einsum("bhic,ijc->bhij", q, keys)) * HEAD_SIZE**-0.5
        weights = scores.masked_fill(~(valid & valid.mT)[:, None], -1e4).softmax(-1)
        mixed = weights @ v
        if not self.plain_values:
            mixed = mixed + torch.einsum("bhij,ijc->bhic", weights, values)
        return self.out(mixed.transpose(1, 2).flatten(2))


class TextLayer(nn.Module):
    def __init__(self, encoder: TextEncoder, index: int, bug: str | None) -> None:
        super().__init__()
        feed = encoder.ffn_layers[index]
        self.attention = RelativeAttention(encoder.attn_layers[index], index, bug)
        self.attention_norm = copy_layer_norm(encoder.norm_layers_1[index])
        self.up, self.down = (Taps(part.weight, part.bias) for part in (feed.conv_1, feed.conv_2))
        self.feed_norm = copy_layer_norm(encoder.norm_layers_2[index])
        self.leak = bug == "padding_leaks" and index == 1

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = self.attention_norm(x + self.attention(x, valid))
        hidden = self.up(x * valid).relu()
        return self.feed_norm(x + self.down(hidden if self.leak else hidden * valid) * valid)


class Sample(nn.Module):
    def __init__(self, source: nn.Conv1d, bug: str | None) -> None:
        super().__init__()
        self.mean, self.log_scale = map(
            linear, source.weight[..., 0].chunk(2), source.bias.chunk(2)
        )
        self.power = 0.5 if bug == "read_as_log_variance" else 1.0

    def forward(self, x: Tensor, noise: Tensor, valid: Tensor) -> Tensor:
        x = x * valid
        spread = (self.power * self.log_scale(x)).exp()
        return (self.mean(x) + NOISE_SCALE * noise * spread) * valid


def plain_weight(source: NormedConv, axes: tuple[int, ...] = (1, 2)) -> Tensor:
    return source.weight_g * functional.normalize(source.weight_v, dim=axes)


class Coupling(nn.Module):
    """`flipped` says that the reference sees this layer's channels in reverse order."""

    def __init__(self, source: ResidualCouplingLayer, flipped: bool, bug: str | None) -> None:
        super().__init__()
        enter, leave, bias = source.pre.weight[..., 0], source.post.weight[..., 0], source.post.bias
        if flipped:
            enter, leave = enter.flip(1), leave.flip(0)
            bias = bias if bug == "bias_not_flipped" else bias.flip(0)
        self.enter, self.leave = linear(enter, source.pre.bias), linear(leave, bias)
        self.filters = nn.ModuleList(
            Taps(plain_weight(part), part.bias) for part in source.enc.in_layers
        )
        first, second = source.enc.res_skip_layers
        weight = plain_weight(first)[..., 0]
        self.residual = linear(weight[:WIDTH], first.bias[:WIDTH])
        self.skips = linear(
            torch.cat([weight[WIDTH:], plain_weight(second)[..., 0]], 1),
            first.bias[WIDTH:] + second.bias,
        )
        self.sign = 1 if bug == "flow_run_forwards" and not flipped else -1

    def gated(self, index: int, x: Tensor) -> Tensor:
        signal, gate = self.filters[index](x).chunk(2, -1)
        return signal.tanh() * gate.sigmoid()

    def forward(self, kept: Tensor, moved: Tensor, valid: Tensor) -> Tensor:
        x = self.enter(kept) * valid
        first = self.gated(0, x)
        second = self.gated(1, (x + self.residual(first)) * valid)
        shift = self.leave(self.skips(torch.cat([first, second], -1)) * valid)
        return (moved + self.sign * shift) * valid


class Synthesiser(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        encoder = reference.enc_p
        self.table = nn.Embedding.from_pretrained(
            encoder.emb.weight.detach() * WIDTH**0.5, freeze=False
        )
        self.text = nn.ModuleList(TextLayer(encoder, i, bug) for i in range(2))
        self.sample = Sample(encoder.proj, bug)
        self.move_low = Coupling(reference.flows[1], True, bug)
        self.move_high = Coupling(reference.flows[0], False, bug)

    def forward(self, tokens: Tensor, lengths: Tensor, noise: Tensor) -> Tensor:
        valid = (torch.arange(tokens.shape[1]) < lengths[:, None])[..., None]
        x = self.table(tokens) * valid
        for layer in self.text:
            x = layer(x, valid)
        low, high = self.sample(x, noise.mT, valid).chunk(2, -1)
        low = self.move_low(high, low, valid)
        return torch.cat([low, self.move_high(low, high, valid)], -1).mT


def make_port(reference: Reference, bug: str | None) -> Synthesiser:
    port = Synthesiser(reference, bug)
    if bug == "causal_padding":
        port.text[0].down.before = 2
    if bug == "weight_norm_over_wrong_axes":
        source = reference.flows[0].enc.in_layers[1]
        port.move_high.filters[1] = Taps(plain_weight(source, (0, 2)), source.bias)
    return port.eval()


def make_inputs() -> list[Tensor]:
    random = generator(13053)
    tokens = torch.randint(VOCABULARY, (2, 18), generator=random)
    return [tokens, torch.tensor([18, 13]), torch.randn(2, LATENT, 18, generator=random)]


PORT = Port(
    "vits",
    make_reference,
    make_port,
    make_inputs,
    {
        "far_offsets_clipped": Bug(
            "text.0.attention", "Offsets beyond the window get its last embedding, not zeros."
        ),
        "causal_padding": Bug("text.0.down", "All of the padding is before the first frame."),
        "relative_values_forgotten": Bug(
            "text.1.attention", "The values get no relative embedding."
        ),
        "padding_leaks": Bug("text.1", "Padding is not zeroed between the two convolutions."),
        "read_as_log_variance": Bug("sample", "The log deviation is halved, as a log variance is."),
        "bias_not_flipped": Bug(
            "move_low.leave", "The flip is folded into the weight but not the bias."
        ),
        "weight_norm_over_wrong_axes": Bug(
            "move_high.filters.1", "The weight is normalised for each input, not each output."
        ),
        "flow_run_forwards": Bug("move_high", "The shift is added, not subtracted."),
    },
)
