"""Six more architectures, each with a port that can be given one of eight bugs.

The cases and their labels are model-labelled: a model wrote them without reading or running tensorprint.
"""

from . import beit, mixer, neox, qwen3, regnet, whisper

PORTS = [qwen3.PORT, neox.PORT, whisper.PORT, regnet.PORT, mixer.PORT, beit.PORT]
