"""Ten small networks, each with a reference, a port, and bugs that can be switched on in the port.

The cases and their labels are model-labelled: a model wrote the networks, the bugs and the culprit of
each bug, without reading or running tensorprint.
"""

from . import bert, gpt2, gru, llama, mixture, mobilenet, resnet, translator, unet, vit

PORTS = [
    resnet.PORT,
    mobilenet.PORT,
    vit.PORT,
    bert.PORT,
    gpt2.PORT,
    llama.PORT,
    mixture.PORT,
    translator.PORT,
    unet.PORT,
    gru.PORT,
]
