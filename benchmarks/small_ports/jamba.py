"""A Jamba whose port puts the sequence first, folds norms and stacks the experts."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, GROUPS, HEAD, HIDDEN, EPS = 110, 48, 4, 2, 12, 80, 1e-6
INNER, STATE, RANK, KERNEL, EXPERTS, CHOSEN = 96, 8, 6, 4, 4, 2


class MambaMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = nn.Linear(WIDTH, 2 * INNER, bias=False)
        self.conv1d = nn.Conv1d(INNER, INNER, KERNEL, padding=KERNEL - 1, groups=INNER)
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(INNER, RANK + 2 * STATE, bias=False)
        self.dt_layernorm = nn.RMSNorm(RANK, EPS)
        self.b_layernorm, self.c_layernorm = nn.RMSNorm(STATE, EPS), nn.RMSNorm(STATE, EPS)
        self.dt_proj = nn.Linear(RANK, INNER)
        self.A_log = nn.Parameter(torch.zeros(INNER, STATE))
        self.D = nn.Parameter(torch.ones(INNER))
        self.out_proj = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        length = x.shape[1]
        x, gate = self.in_proj(x).mT.chunk(2, 1)
        x = self.act(self.conv1d(x)[..., :length])
        step, write, read = self.x_proj(x.mT).split([RANK, STATE, STATE], -1)
        step, write, read = self.dt_layernorm(step), self.b_layernorm(write), self.c_layernorm(read)
        step = functional.softplus(self.dt_proj(step)).mT
        decay = torch.exp(-self.A_log.float().exp()[:, None] * step[..., None])
        update = step[..., None] * write[:, None].float() * x[..., None]
        state, outputs = decay.new_zeros(len(x), INNER, STATE), []
        for time in range(length):
            state = decay[:, :, time] * state + update[:, :, time]
            outputs.append(state.to(x.dtype) @ read[:, time, :, None])
        scanned = torch.cat(outputs, -1) + x * self.D[:, None]
        return self.out_proj((scanned * self.act(gate)).mT)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, GROUPS * HEAD, bias=False)
        self.v_proj = nn.Linear(WIDTH, GROUPS * HEAD, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        key, value = (part.repeat_interleave(HEADS // GROUPS, 1) for part in (key, value))
        mask = x.new_full((x.shape[1], x.shape[1]), -math.inf).triu(1)
        weights = (query @ key.mT / math.sqrt(HEAD) + mask).softmax(-1)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class SparseMixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(FeedForward() for _ in range(EXPERTS))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1, dtype=torch.float32).topk(CHOSEN)
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            row, rank = torch.where(chosen == index)
            total.index_add_(0, row, expert(rows[row]) * weights[row, rank, None].to(x.dtype))
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attn = Attention() if index == 2 else None
        self.mamba = None if index == 2 else MambaMixer()
        self.pre_ff_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.feed_forward = SparseMixture() if index % 2 else FeedForward()

    def forward(self, x):
        x = x + (self.mamba or self.self_attn)(self.input_layernorm(x))
        return x + self.feed_forward(self.pre_ff_layernorm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(index) for index in range(4))
        self.final_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.final_layernorm(x))


@torch.no_grad()
def make_reference():
    """The seeded model, with rates, steps and skip gains near Mamba's usual ones."""
    model = seeded(Reference, 2002)
    for module in model.modules():
        if isinstance(module, MambaMixer):
            module.A_log += torch.arange(1, STATE + 1).log()
            module.D.mul_(0.1).add_(1)
            module.dt_proj.bias -= 2.5
    return model


def normalize(x, gain=None):
    return functional.rms_norm(x, x.shape[-1:], gain, EPS)


class ShortFilter(nn.Module):
    """A causal depthwise convolution and SiLU; tap `n` reads the token `n` steps back."""

    def __init__(self, source, flip):
        super().__init__()
        taps = source.weight[:, 0].T
        self.taps, self.bias = own(taps.flip(0) if flip else taps), own(source.bias)

    def forward(self, x):
        past = functional.pad(x, (0, 0, 0, 0, KERNEL - 1, 0))
        total = sum(
            tap * past[KERNEL - 1 - lag : len(past) - lag] for lag, tap in enumerate(self.taps)
        )
        return functional.silu(total + self.bias)


class Select(nn.Module):
    """The steps, and the vectors that write and read the state."""

    def __init__(self, source):
        super().__init__()
        self.reduce = copy_linear(source.x_proj)
        self.steps = linear(source.dt_proj.weight * source.dt_layernorm.weight)
        self.write_gain = own(source.b_layernorm.weight)
        self.read_gain = own(source.c_layernorm.weight)
        self.plain = False

    def forward(self, x):
        low, write, read = self.reduce(x).split([RANK, STATE, STATE], -1)
        if not self.plain:
            write, read = normalize(write, self.write_gain), normalize(read, self.read_gain)
        return self.steps(normalize(low)), write, read


class Scan(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.rates, self.skip = own(-source.A_log.exp().T), own(source.D)
        self.step_bias = own(source.dt_proj.bias)

    def forward(self, x, steps, writes, reads):
        steps = functional.softplus(steps.float() + self.step_bias)
        state, outputs = 0, []
        for now, step, write, read in zip(x, steps, writes, reads, strict=True):
            state = (
                state * (step[:, None] * self.rates).exp()
                + write[..., None] * (step * now)[:, None]
            )
            outputs.append((state * read[..., None]).sum(1))
        return torch.stack(outputs).type_as(x) + x * self.skip


class StateSpace(nn.Module):
    def __init__(self, source, gain, flip):
        super().__init__()
        signal, gate = (source.in_proj.weight * gain).chunk(2)
        self.signal, self.gate = linear(signal), linear(gate)
        self.filter = ShortFilter(source.conv1d, flip)
        self.select, self.scan = Select(source), Scan(source)
        self.emit = copy_linear(source.out_proj)

    def forward(self, x):
        signal = self.filter(self.signal(x))
        return self.emit(self.scan(signal, *self.select(signal)) * functional.silu(self.gate(x)))


class Attend(nn.Module):
    def __init__(self, source, gain, bug):
        super().__init__()
        parts = (source.q_proj.weight, source.k_proj.weight, source.v_proj.weight)
        self.project, self.emit = linear(torch.cat(parts) * gain), copy_linear(source.o_proj)
        self.causal = bug != "not_causal"

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (-1, HEAD)).permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(
            *heads.split([HEADS, GROUPS, GROUPS], 1), is_causal=self.causal, enable_gqa=True
        )
        return self.emit(mixed.permute(2, 0, 1, 3).flatten(2))


def gate_and_up(source, gain):
    return torch.cat([source.gate_proj.weight, source.up_proj.weight]) * gain


class Dense(nn.Module):
    def __init__(self, source, gain):
        super().__init__()
        self.widen, self.narrow = linear(gate_and_up(source, gain)), copy_linear(source.down_proj)

    def forward(self, x):
        gate, plain = self.widen(x).chunk(2, -1)
        return self.narrow(functional.silu(gate) * plain)


class Bank(nn.Module):
    """Runs every expert on every token."""

    def __init__(self, experts, gain):
        super().__init__()
        self.widen = own(torch.stack([gate_and_up(expert, gain).T for expert in experts]))
        self.narrow = own(torch.stack([expert.down_proj.weight.T for expert in experts]))

    def forward(self, x):
        gate, plain = torch.einsum("tbw,ewh->tbeh", x, self.widen).chunk(2, -1)
        return torch.einsum("tbeh,ehw->tbew", functional.silu(gate) * plain, self.narrow)


class Routed(nn.Module):
    def __init__(self, source, gain, index, bug):
        super().__init__()
        self.score = linear(source.router.weight * gain)
        self.bank = Bank(source.experts, 1 if (bug, index) == ("gain_not_folded", 3) else gain)
        self.renormalize = bug == "shares_renormalized"

    def forward(self, x):
        shares, chosen = self.score(x).float().softmax(-1).topk(CHOSEN)
        if self.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        picked = self.bank(x).take_along_dim(chosen[..., None], 2)
        return (picked * shares[..., None].type_as(x)).sum(2)


class Unit(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        gain = layer.input_layernorm.weight
        if layer.mamba is None:
            self.across = Attend(layer.self_attn, gain, bug)
        else:
            self.across = StateSpace(layer.mamba, gain, bug != "taps_not_flipped")
        source, gain = layer.feed_forward, layer.pre_ff_layernorm.weight
        self.within = Routed(source, gain, index, bug) if index % 2 else Dense(source, gain)

    def forward(self, x):
        x = x + self.across(normalize(x))
        return x + self.within(normalize(x))


class SequenceFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.table = copy_embedding(reference.embed_tokens)
        self.units = nn.Sequential(
            *(Unit(layer, index, bug) for index, layer in enumerate(reference.layers))
        )
        self.last_gain = own(reference.final_layernorm.weight)
        self.predict = copy_linear(reference.lm_head)

    def forward(self, tokens):
        x = self.units(self.table(tokens.T))
        return self.predict(normalize(x, self.last_gain)).transpose(0, 1)


def make_port(reference, bug):
    port = SequenceFirst(reference, bug)
    if bug == "inner_norms_missing":
        port.units[1].across.select.plain = True
    if bug == "skip_not_loaded":
        nn.init.ones_(port.units[3].across.scan.skip)
    if bug == "one_percent":
        scale_output(port.units[2].within.narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[0].across.gate, 57, 0.7)
    return port.eval()


PORT = Port(
    "jamba",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(3002))],
    {
        "taps_not_flipped": Bug("units.0.across.filter", "The taps are in reverse order."),
        "one_channel": Bug("units.0.across.gate", "Output channel 57 is 30% too small."),
        "inner_norms_missing": Bug("units.1.across.select", "The B and C vectors have no norm."),
        "shares_renormalized": Bug("units.1.within", "The chosen shares are scaled to sum to one."),
        "not_causal": Bug("units.2.across", "Tokens attend to later tokens."),
        "one_percent": Bug("units.2.within.narrow", "The output is 1% too large."),
        "skip_not_loaded": Bug("units.3.across.scan", "The skip gains are left at one."),
        "gain_not_folded": Bug("units.3.within.bank", "The experts lack the norm's gain."),
    },
)
