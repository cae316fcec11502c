"""An N-BEATS whose port splits each block's coefficients and evaluates its bases by formula."""

import math

import torch
from torch import Tensor, nn

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    generator,
    own,
    seeded,
)

PAST, FUTURE, WIDTH, DEPTH, TERMS, HARMONICS = 30, 10, 64, 4, 4, 5


class FixedBasis(nn.Module):
    def __init__(self, seasonal: bool) -> None:
        super().__init__()
        for name, length in (("backcast_template", PAST), ("forecast_template", FUTURE)):
            if seasonal:
                angles = math.tau * torch.arange(HARMONICS)[:, None] * torch.arange(length) / FUTURE
                angles = -angles if name == "backcast_template" else angles
                template = torch.cat([angles.cos(), angles.sin()])
            else:
                template = (torch.arange(length) / length) ** torch.arange(TERMS)[:, None]
            self.register_buffer(name, template)

    def forward(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        ahead, behind = theta.chunk(2, -1)
        return behind @ self.backcast_template, ahead @ self.forecast_template


class GenericBasis(nn.Module):
    def forward(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        return theta[:, :PAST], theta[:, PAST:]


class NBeatsBlock(nn.Module):
    def __init__(self, size: int, basis: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH if i else PAST, WIDTH) for i in range(DEPTH))
        self.basis_parameters, self.basis_function = nn.Linear(WIDTH, size), basis

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            x = layer(x).relu()
        return self.basis_function(self.basis_parameters(x))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            [
                NBeatsBlock(2 * TERMS, FixedBasis(False)),
                NBeatsBlock(4 * HARMONICS, FixedBasis(True)),
                NBeatsBlock(PAST + FUTURE, GenericBasis()),
            ]
        )

    def forward(self, history: Tensor, mask: Tensor) -> Tensor:
        residuals, mask, forecast = history.flip(1), mask.flip(1), history[:, -1:]
        for block in self.blocks:
            backcast, block_forecast = block(residuals)
            residuals, forecast = (residuals - backcast) * mask, forecast + block_forecast
        return forecast


@torch.no_grad()
def make_reference() -> Reference:
    model = seeded(Reference, 13061)
    for block in model.blocks:
        for layer in block.layers:
            layer.weight *= 1.3  # Keeps the signal from fading through the ReLUs.
    return model


class Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.kernel, self.bias = own(weight.T), own(bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.kernel)


class Polynomial(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.span = length, length

    def forward(self, coefficients: Tensor) -> Tensor:
        time, total = torch.arange(self.length) / self.span, torch.zeros(())
        for coefficient in reversed(coefficients.float().split(1, 1)):
            total = total * time + coefficient
        return total.to(coefficients.dtype)


class Waves(nn.Module):
    def __init__(self, length: int, direction: int) -> None:
        super().__init__()
        self.length, self.rate, self.interleaved = length, direction * math.tau / FUTURE, False

    def forward(self, coefficients: Tensor) -> Tensor:
        angles = torch.outer(torch.arange(HARMONICS), torch.arange(self.length)) * self.rate
        even, odd = coefficients.float().chunk(2, 1)
        if self.interleaved:
            even, odd = coefficients.float().unflatten(1, (-1, 2)).unbind(2)
        return (even @ angles.cos() + odd @ angles.sin()).to(coefficients.dtype)


class Component(nn.Module):
    """Gives what is left of the history, and its own share of the forecast."""

    def __init__(self, source: NBeatsBlock, back_curve: nn.Module, ahead_curve: nn.Module) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for layer in source.layers:
            self.trunk.extend([Dense(layer.weight, layer.bias), nn.ReLU()])
        weight, bias = source.basis_parameters.weight, source.basis_parameters.bias
        if isinstance(source.basis_function, GenericBasis):
            back, ahead = slice(PAST), slice(PAST, None)
        else:
            ahead, back = slice(len(bias) // 2), slice(len(bias) // 2, None)
        self.back, self.back_curve = Dense(weight[back], bias[back]), back_curve
        self.ahead, self.ahead_curve = Dense(weight[ahead], bias[ahead]), ahead_curve
        self.masked = True

    def forward(self, x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.trunk(x)
        left = x - self.back_curve(self.back(hidden))
        return left * seen if self.masked else left, self.ahead_curve(self.ahead(hidden))


class Forecaster(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        trend, season, rest = reference.blocks
        self.trend = Component(trend, Polynomial(PAST), Polynomial(FUTURE))
        self.season = Component(season, Waves(PAST, -1), Waves(FUTURE, 1))
        self.rest = Component(rest, nn.Identity(), nn.Identity())
        self.level_at = -1 if bug == "level_from_oldest_value" else 0

    def forward(self, history: Tensor, mask: Tensor) -> Tensor:
        x, seen = history.flip(1), mask.flip(1)
        level, shares = x[:, self.level_at, None], []
        for component in (self.trend, self.season, self.rest):
            x, share = component(x, seen)
            shares.append(share)
        return level + torch.stack(shares).sum(0)


def make_port(reference: Reference, bug: str | None) -> Forecaster:
    port = Forecaster(reference, bug)
    if bug == "time_includes_end":
        port.trend.ahead_curve.span = FUTURE - 1
    if bug == "leaky_relu":
        for component in (port.trend, port.season, port.rest):
            for index in range(1, 2 * DEPTH, 2):
                component.trunk[index] = nn.LeakyReLU()
    if bug == "mask_forgotten":
        port.trend.masked = False
    if bug == "kernel_not_transposed":
        port.season.trunk[4].kernel = own(reference.blocks[1].layers[2].weight)
    if bug == "backcast_runs_forwards":
        port.season.back_curve = Waves(PAST, 1)
    if bug == "waves_interleaved":
        port.season.ahead_curve.interleaved = True
    if bug == "bias_from_wrong_rows":
        port.rest.ahead.bias = own(reference.blocks[2].basis_parameters.bias[:FUTURE])
    return port.eval()


def make_inputs() -> list[Tensor]:
    random, time = generator(13062), torch.arange(PAST)
    level, slope, phase = torch.randn(3, 8, 1, generator=random)
    history = 0.5 * level + slope * time / PAST + (math.tau * time / FUTURE + 3 * phase).sin()
    history = history + 0.3 * torch.randn(8, PAST, generator=random)
    mask = (time >= torch.tensor([0, 0, 7, 0, 12, 0, 3, 0])[:, None]).float()
    return [history * mask, mask]


PORT = Port(
    "nbeats",
    make_reference,
    make_port,
    make_inputs,
    {
        "leaky_relu": Bug("trend.trunk.1", "Every ReLU leaks, with a slope of 0.01."),
        "time_includes_end": Bug(
            "trend.ahead_curve", "Time runs to 1 instead of stopping a step short."
        ),
        "mask_forgotten": Bug("trend", "What is left of the history is not masked."),
        "kernel_not_transposed": Bug("season.trunk.4", "The square weight is not transposed."),
        "backcast_runs_forwards": Bug("season.back_curve", "The sines have the wrong sign."),
        "waves_interleaved": Bug(
            "season.ahead_curve", "Cosine and sine terms are read as pairs, not as halves."
        ),
        "bias_from_wrong_rows": Bug("rest.ahead", "The bias is cut from the backcast's rows."),
        "level_from_oldest_value": Bug("", "The level is the oldest value, not the newest."),
    },
)
