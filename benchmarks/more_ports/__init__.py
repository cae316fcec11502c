"""Eight more small networks, each with a reference, a port, and bugs that can be switched on in it.

The cases and their labels are model-labelled: a model wrote the networks, the bugs and the culprit of
each bug, without reading or running tensorprint.
"""

from . import clip, conformer, convnext, densenet, dit, gemma, swin, t5

PORTS = [
    convnext.PORT,
    densenet.PORT,
    swin.PORT,
    t5.PORT,
    gemma.PORT,
    conformer.PORT,
    clip.PORT,
    dit.PORT,
]
