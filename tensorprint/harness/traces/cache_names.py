"""Reading the names of a cache's tensors, which every model and exporter spells in its own way."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from tensorprint import trees
from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.trace import get_key


class Role(NamedTuple):
    """What a name such as `present.0.encoder.key` says about a tensor of a cache."""

    layer: tuple[int, ...]
    is_cross_attention: bool
    part: str  # "k" for keys, "v" for values, or else empty
    last_word: tuple[str, ...]

    @property
    def is_of_cache(self) -> bool:
        return bool(self.layer and self.part)


def parse_role(name: str) -> Role:
    """Return a name's role. Its container's name, as in `past_key_values`, and plurals say nothing."""
    # The tuples of transformers hold each layer's keys and values, then those of cross-attention.
    if place := re.search(r"key_?values\[(\d+)\]\[([0-3])\]$", name):
        layer, index = map(int, place.groups())
        return Role((layer,), index >= 2, "kv"[index % 2], ())
    parts = parse_name(re.sub(r"key_?values|(?<=key)s|(?<=value)s|s$", "", name))
    return Role(
        parts.numbers[-1:],
        is_cross_attention=not {"cross", "encoder"}.isdisjoint(parts.words),
        part=next((word for word in reversed(parts.words) if word in ("k", "v")), ""),
        last_word=parts.words[-1:],
    )


def without_tuple_caches(names: list[str]) -> list[str]:
    """Leave out the outputs that lie in a tuple of tuples, as the layers of a cache do."""
    return [name for name in names if not re.search(r".\[\d+\]\[\d+\]$", get_key(name))]


def order_by_layer(name: str) -> tuple[Any, ...]:
    """Return a key that sorts a cache as tuples hold it: by layer, and keys before values."""
    return *parse_role(name)[:3], trees.natural_key(name)


def index_by_role(names: list[str], graph: Graph) -> dict[Hashable, str]:
    """Return each name by its layer and its part of the cache, unless two names share those."""
    by_role = defaultdict(list)
    for name in (name for name in names if "#" not in name):  # Only a first call's cache is kept.
        role = parse_role(name)
        by_role[role[:3] if role.part else (role, graph.trace._members[name].shape)].append(name)
    return {role: found[0] for role, found in by_role.items() if len(found) == 1}
