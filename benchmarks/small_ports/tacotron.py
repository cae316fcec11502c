"""A teacher-forced Tacotron 2 without dropout, whose port writes out its cells and folds norms."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    filled,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

SYMBOLS, WIDTH, STATE, PRENET, SCORE, FILTERS, REACH, MELS = 60, 48, 64, 32, 32, 8, 7, 20


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(convolution(WIDTH, WIDTH) for _ in range(3))
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        for layer in self.convolutions:
            x = layer(x).relu()
        return self.lstm(x.transpose(1, 2))[0]


class Prenet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, PRENET, bias=False) for size in (MELS, PRENET))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


class LocationLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.location_conv = nn.Conv1d(2, FILTERS, REACH, padding=REACH // 2, bias=False)
        self.location_dense = nn.Linear(FILTERS, SCORE, bias=False)

    def forward(self, history):
        return self.location_dense(self.location_conv(history).transpose(1, 2))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_layer = nn.Linear(STATE, SCORE, bias=False)
        self.memory_layer = nn.Linear(WIDTH, SCORE, bias=False)
        self.location_layer = LocationLayer()
        self.v = nn.Linear(SCORE, 1, bias=False)

    def forward(self, query, memory, processed, history):
        total = self.query_layer(query[:, None]) + self.location_layer(history) + processed
        weights = self.v(total.tanh()).squeeze(2).softmax(1)
        return torch.bmm(weights[:, None], memory).squeeze(1), weights


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.prenet = Prenet()
        self.attention_rnn = nn.LSTMCell(PRENET + WIDTH, STATE)
        self.attention_layer = Attention()
        self.decoder_rnn = nn.LSTMCell(STATE + WIDTH, STATE)
        self.linear_projection = nn.Linear(STATE + WIDTH, MELS)
        self.gate_layer = nn.Linear(STATE + WIDTH, 1)

    def forward(self, memory, mels):
        batch, length, _ = memory.shape
        frames = self.prenet(functional.pad(mels, (1, -1)).permute(2, 0, 1))
        processed = self.attention_layer.memory_layer(memory)
        context = memory.new_zeros(batch, WIDTH)
        weights = total = memory.new_zeros(batch, length)
        first = second = None
        outputs, gates = [], []
        for frame in frames:
            first = self.attention_rnn(torch.cat([frame, context], 1), first)
            history = torch.stack([weights, total], 1)
            context, weights = self.attention_layer(first[0], memory, processed, history)
            total = total + weights
            second = self.decoder_rnn(torch.cat([first[0], context], 1), second)
            both = torch.cat([second[0], context], 1)
            outputs.append(self.linear_projection(both))
            gates.append(self.gate_layer(both))
        return torch.stack(outputs, 2), torch.cat(gates, 1)


class Postnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(
            [convolution(MELS, WIDTH), convolution(WIDTH, WIDTH), convolution(WIDTH, MELS)]
        )

    def forward(self, x):
        for layer in self.convolutions[:-1]:
            x = layer(x).tanh()
        return self.convolutions[-1](x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, WIDTH)
        self.encoder = Encoder()
        self.decoder = Decoder()
        self.postnet = Postnet()

    def forward(self, text, mels):
        mels, gates = self.decoder(self.encoder(self.embedding(text).transpose(1, 2)), mels)
        return mels + self.postnet(mels), gates


@torch.no_grad()
def make_reference():
    """The seeded reference, with unit embeddings and trained-looking batch norms."""
    model, source = seeded(Reference, 505), generator(705)
    model.embedding.weight.normal_(generator=source)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.weight.uniform_(0.6, 1.4, generator=source)
            norm.running_mean.normal_(0, 0.2, generator=source)
            norm.running_var.uniform_(0.3, 1.2, generator=source)
    return model


def folded(source, flipped=False):
    """One convolution that does the work of a convolution and its batch norm."""
    layer, norm = source
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = layer.weight * gain[:, None, None]
    return filled(
        nn.Conv1d(layer.in_channels, layer.out_channels, 5, padding=2, device="meta"),
        weight.flip(2) if flipped else weight,
        norm.bias + (layer.bias - norm.running_mean) * gain,
    )


class Cell(nn.Module):
    """An LSTM step with one product for the input and the state."""

    def __init__(self, source, suffix="", one_bias=False):
        super().__init__()
        input_weight, state_weight, input_bias, state_bias = (
            getattr(source, name + suffix)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        self.gates = linear(
            torch.cat([input_weight, state_weight], 1),
            input_bias if one_bias else input_bias + state_bias,
        )
        self.forget_bias = 0.0

    def forward(self, x, hidden, cell):
        write, forget, new, show = self.gates(torch.cat([x, hidden], 1)).chunk(4, 1)
        cell = (forget + self.forget_bias).sigmoid() * cell + write.sigmoid() * new.tanh()
        return show.sigmoid() * cell.tanh(), cell


def scan(step, x):
    hidden = cell = x.new_zeros(len(x), WIDTH // 2)
    outputs = []
    for item in x.unbind(1):
        hidden, cell = step(item, hidden, cell)
        outputs.append(hidden)
    return torch.stack(outputs, 1)


class BothWays(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.ahead = Cell(source, "_l0")
        self.back = Cell(source, "_l0_reverse")
        self.flip_back = bug != "backward_pass_left_reversed"

    def forward(self, x):
        ahead, back = scan(self.ahead, x), scan(self.back, x.flip(1))
        return torch.cat([ahead, back.flip(1) if self.flip_back else back], 2)


class Reader(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.symbols = copy_embedding(reference.embedding)
        self.filters = nn.Sequential()
        for index, layer in enumerate(reference.encoder.convolutions):
            self.filters.extend([folded(layer, bug == "kernel_flipped" and index == 1), nn.ReLU()])
        self.recurrent = BothWays(reference.encoder.lstm, bug)

    def forward(self, text):
        return self.recurrent(self.filters(self.symbols(text).mT).mT)


class Align(nn.Module):
    """Attention weights, with the location convolution and its projection merged."""

    def __init__(self, source):
        super().__init__()
        location = source.location_layer
        self.query = copy_linear(source.query_layer)
        self.location = linear(
            location.location_dense.weight @ location.location_conv.weight.flatten(1)
        )
        self.energy = copy_linear(source.v)

    def forward(self, state, keys, last, total):
        history = functional.pad(torch.stack([last, total], 2), (0, 0, REACH // 2, REACH // 2))
        windows = history.unfold(1, REACH, 1).flatten(2)
        summed = self.query(state)[:, None] + self.location(windows) + keys
        return self.energy(summed.tanh())[..., 0].softmax(1)


class Speaker(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        first, second = source.prenet.layers
        self.squeeze = nn.Sequential(copy_linear(first), nn.ReLU(), copy_linear(second), nn.ReLU())
        self.keys = copy_linear(source.attention_layer.memory_layer)
        self.listen = Cell(source.attention_rnn, one_bias=bug == "state_bias_dropped")
        self.align = Align(source.attention_layer)
        self.speak = Cell(source.decoder_rnn)
        heads = (source.linear_projection, source.gate_layer)
        self.emit = linear(
            torch.cat([head.weight for head in heads]), torch.cat([head.bias for head in heads])
        )
        self.accumulate = bug != "alignment_not_accumulated"

    def forward(self, memory, mels):
        frames = self.squeeze(functional.pad(mels, (1, -1)).mT)
        keys = self.keys(memory)
        context = torch.zeros_like(memory[:, 0])
        last = total = torch.zeros_like(memory[..., 0])
        lower = upper = (memory.new_zeros(len(memory), STATE),) * 2
        states = []
        for frame in frames.unbind(1):
            lower = self.listen(torch.cat([frame, context], 1), *lower)
            last = self.align(lower[0], keys, last, total)
            total = total + last if self.accumulate else last
            context = (last[..., None] * memory).sum(1)
            upper = self.speak(torch.cat([lower[0], context], 1), *upper)
            states.append(torch.cat([upper[0], context], 1))
        output = self.emit(torch.stack(states, 1))
        return output[..., :MELS].mT, output[..., MELS]


class Refiner(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.filters = nn.ModuleList(folded(layer) for layer in source.convolutions)
        self.squashed = len(self.filters) - (bug != "tanh_after_last_filter")

    def forward(self, mels):
        x = mels
        for index, layer in enumerate(self.filters):
            x = layer(x).tanh() if index < self.squashed else layer(x)
        return mels + x


class Unrolled(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.reader = Reader(reference, bug)
        self.speaker = Speaker(reference.decoder, bug)
        self.refiner = Refiner(reference.postnet, bug)

    def forward(self, text, mels):
        mels, stops = self.speaker(self.reader(text), mels)
        return self.refiner(mels), stops


def make_port(reference, bug):
    port = Unrolled(reference, bug)
    if bug == "forget_bias_added":
        port.speaker.speak.forget_bias = 1.0
    if bug == "one_percent":
        scale_output(port.refiner.filters[1], 1.01)
    if bug == "one_channel":
        scale_channel(port.speaker.squeeze[2], 5, 1.3)
    return port.eval()


def make_inputs():
    source = generator(605)
    text = torch.randint(SYMBOLS, (2, 14), generator=source)
    return [text, torch.randn(2, MELS, 10, generator=source)]


PORT = Port(
    "tacotron",
    make_reference,
    make_port,
    make_inputs,
    {
        "kernel_flipped": Bug("reader.filters.2", "The kernel is reversed in time."),
        "backward_pass_left_reversed": Bug(
            "reader.recurrent", "The backward outputs are not put back in order."
        ),
        "one_channel": Bug("speaker.squeeze.2", "Output channel 5 is 30% too large."),
        "state_bias_dropped": Bug("speaker.listen.gates", "Only one of the two biases is loaded."),
        "forget_bias_added": Bug("speaker.speak", "One is added to the forget gate."),
        "alignment_not_accumulated": Bug("speaker", "The running total keeps only the last step."),
        "one_percent": Bug("refiner.filters.1", "The output is 1% too large."),
        "tanh_after_last_filter": Bug("refiner", "The last filter is followed by tanh too."),
    },
)
