"""Finding where a tensor starts among the other brackets of a log."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from tensorprint.descriptor import MAX_RANK
from tensorprint.sources.text import bracketed, lines, prefixes, print_tensor, tokens

Form = Literal["print_tensor", "dense", "xla", "call", "bare"]
_MARKS = "[{(<"
_MARK = re.compile(f"[{re.escape(_MARKS)}]")
# The first item of a list: a number, or something that stands for one and will be refused later.
_ITEM = rf"(?:\(?{tokens.NUMBER}(?:[\s,)\]}}]|$)|\.\.\.|null|None|--[\s,\]])"
# Opening brackets, perhaps with XLA's comments, and then an item or the end of an empty list.
_LIST = re.compile(rf"[\[{{](?:[\s\[{{]|/\*[^*\n]*\*/)*(?:{_ITEM}|\]|(?<=\{{\{{)\}})", re.ASCII)
# Brackets that a log uses for other things: a time, an index before ":" or "=", or a checkbox.
_TAG = re.compile(rf"\[ *(?:(?:{prefixes.TIME})|[\d,]+\] ?[:<=]|\d+\] +[\w+-]| \])", re.ASCII)
_LIST_OF_STRINGS = re.compile(r'\[[\s\[]*"')
_HEADING = re.compile(print_tensor.HEADING)
# A name such as "array", "torch.tensor" or "np.float32", and the start of its argument.
_CONSTRUCTOR = re.compile(r"(?<![\w.])(?:[\w.]*(?:[aA]rray|[tT]ensor|matrix)|np\.[a-z]+\d*)$")
_ARGUMENT = re.compile(rf"\(\s*(?:\[|{tokens.NUMBER}\s*[,)]|{tokens.NUMBER} *[+-])", re.ASCII)
_XLA_TYPE = re.compile(rf"\b{bracketed.XLA_TYPE}$")
# What follows an XLA type: "[]" and a scalar, or a shape and a brace. A layout may come between.
_XLA_VALUE = re.compile(
    rf"\[\](?:\{{\}})? +(?:constant\(|\(?{tokens.NUMBER})|\[[\d,]+\](?:\{{[^}}\n]*\}})?\s+(?:constant\()?\{{"
)
_MAX_NAME_LENGTH = 64  # the characters before a bracket that are searched for a name
# Brackets at the end of a line, with the lines that follow them.
_LEFT_OPEN = re.compile(rf"(?:\(|[\[{{]+)[ \t]*(?:\n.{{0,{prefixes.MAX_LENGTH}}}){{1,{MAX_RANK}}}")
_OPENING_RUN = re.compile(r"[\[{][\s\[{]*")


class Opening(NamedTuple):
    """The position in a text at which a tensor starts, and the form in which it is written."""

    form: Form
    start: int


def find_opening(text: str) -> Opening | None:
    """Return where the first bracketed tensor in `text` starts, if there is one."""
    # `str.find` skips a long text without brackets much faster than a regular expression does.
    position = min((first for mark in _MARKS if (first := text.find(mark)) >= 0), default=len(text))
    while mark := _MARK.search(text, position):
        if opening := _classify_bracket(text, mark.start()):
            return opening
        run = _OPENING_RUN.match(text, mark.start())
        position = run.end() if run else mark.end()
    return None


def _classify_bracket(text: str, position: int) -> Opening | None:
    """Return the tensor that the bracket at `position` belongs to, or None if it opens none."""
    before = text[max(0, position - _MAX_NAME_LENGTH) : position].rpartition("\n")[2]
    start = position
    if ahead := _LEFT_OPEN.match(text, position):  # Look past the next lines' prefixes.
        head = text[max(0, position - prefixes.MAX_LENGTH) : position].rpartition("\n")[2]
        text, position = prefixes.strip_prefixes(ahead[0], head), 0
    if text[position] == "<":
        return Opening("dense", start - len("dense")) if before.endswith("dense") else None
    if text[position] == "(":
        name = _ARGUMENT.match(text, position) and _CONSTRUCTOR.search(before)
        return Opening("call", start - len(name[0])) if name else None
    if before.endswith(": shape = "):
        heading = _HEADING.search(text, text.rfind("\n", 0, position) + 1)
        if heading and heading.start() < position:
            return Opening("print_tensor", heading.start())
    if _XLA_VALUE.match(text, position) and (name := _XLA_TYPE.search(before)):
        return Opening("xla", start - len(name[0]))
    if start == 0 and _LIST_OF_STRINGS.match(text):  # JSON, to be refused as not numbers.
        return Opening("bare", 0)
    if not _LIST.match(text, position) or _TAG.match(text, position):
        return None
    is_subscript = re.search(r"[\w\])]$", before)
    return None if is_subscript or lines.SHAPE_LABEL.search(before) else Opening("bare", start)
