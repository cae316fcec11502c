"""The records that say what a detector found: changed values, moved values, or only a place."""

from typing import TypeAlias

from tensorprint.diagnosis.explanations.moves import Move
from tensorprint.diagnosis.explanations.places import Place
from tensorprint.diagnosis.explanations.values import ValueChange

Explanation: TypeAlias = ValueChange | Move | Place
