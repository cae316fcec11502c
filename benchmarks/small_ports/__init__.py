"""Small networks, each with a reference, a port, and bugs that can be switched on in the port.

The cases and their labels are model-labelled: a model wrote the networks, the bugs and the culprit of
each bug, without reading or running tensorprint.
"""

import importlib
import pkgutil

_HELPERS = ("layers", "port", "weights")
# The newest ports. docs/performance.md has their scores from before any rule was tuned on them.
NEWEST = (
    "bigbird",
    "canine",
    "davit",
    "edgenext",
    "fastvit",
    "gin",
    "gla",
    "hiera",
    "m2m100",
    "nbeats",
    "olmoe",
    "speecht5",
    "swinv2",
    "tabnet",
    "vits",
    "xglm",
)

PORTS = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").PORT
    for module in pkgutil.iter_modules(__path__)
    if module.name not in _HELPERS
}
