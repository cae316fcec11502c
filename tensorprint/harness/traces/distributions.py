"""A torch distribution that a model returns, as the tensors and the text that define it."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np


def open_distribution(value: Any) -> Any:
    """Return an object that holds a distribution's arguments and its family, or else `value`."""
    torch = sys.modules.get("torch")
    if not torch or not isinstance(value, torch.distributions.Distribution):
        return value
    lazy_type = torch.distributions.utils.lazy_property
    lazy = [name for name in vars(value) if isinstance(getattr(type(value), name, None), lazy_type)]
    # The first of these was given, as `logits` or `probs`. The others are cached when they are used.
    derived = {"_param", *lazy[1:], *(name for name in lazy if name.startswith("_"))}
    parts = {
        name: np.asarray(part) if isinstance(part, float) else open_distribution(part)
        for name, part in vars(value).items()
        if name not in derived
    }
    return SimpleNamespace(**parts | {"family": np.asarray(_name_family(value))})


def _list_numbers(holder: object, kind: Any) -> list[np.float32]:
    """Return the public attributes that are plain numbers, such as a count of trials."""
    attributes = vars(holder).items()
    return [np.float32(x) for name, x in attributes if name[0] != "_" and isinstance(x, kind)]


def _name_family(distribution: Any) -> str:
    """Return what tells a distribution from another with the same tensors, such as its class."""
    own_class = next(x for x in type(distribution).__mro__ if x.__module__.startswith("torch."))
    words = [own_class.__name__, distribution.event_shape, *_list_numbers(distribution, int)]
    for transform in getattr(distribution, "transforms", ()):
        words += [type(transform).__name__, *_list_numbers(transform, int | float)]
    return " ".join(map(str, words))
