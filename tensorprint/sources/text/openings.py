"""Finding where a tensor starts among the other brackets of a log."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from tensorprint.descriptor import MAX_RANK
from tensorprint.sources.text import bracketed, lines, own, prefixes, words

Form = Literal["own", "dense", "xla", "call", "bare"]
_MARKS = "[{(<"
_MARK = re.compile(f"[{re.escape(_MARKS)}]")
_ITEM = rf"(?:\(?{words.NUMBER}(?:[\s,)\]}}]|$)|\.\.\.|null|None|--[\s,\]])"
_LIST = re.compile(rf"[\[{{](?:[\s\[{{]|/\*[^*\n]*\*/)*(?:{_ITEM}|\]|(?<=\{{\{{)\}})", re.ASCII)
_TAG = re.compile(rf"\[ *(?:(?:{prefixes.TIME})|[\d,]+\] ?[:<=]|\d+\] +[\w+-]| \])", re.ASCII)
_OF_STRINGS = re.compile(r'\[[\s\[]*"')
_HEADING = re.compile(own.HEADING)
_CALLED = re.compile(r"(?<![\w.])(?:[\w.]*(?:[aA]rray|[tT]ensor|matrix)|np\.[a-z]+\d*)$")
_ARGUMENT = re.compile(rf"\(\s*(?:\[|{words.NUMBER}\s*[,)]|{words.NUMBER} *[+-])", re.ASCII)
_XLA_TYPE = re.compile(rf"\b{bracketed.XLA_TYPE}$")
_XLA_VALUE = re.compile(
    rf"\[\](?:\{{\}})? +(?:constant\(|\(?{words.NUMBER})|\[[\d,]+\](?:\{{[^}}\n]*\}})?\s+(?:constant\()?\{{"
)
_LONGEST_NAME = 64  # characters before a bracket that tell what it opens
_LEFT_OPEN = re.compile(rf"(?:\(|[\[{{]+)[ \t]*(?:\n.{{0,{prefixes.LONGEST}}}){{1,{MAX_RANK}}}")
_RUN = re.compile(r"[\[{][\s\[{]*")


class Opening(NamedTuple):
    form: Form
    start: int


def first_opening(text: str) -> Opening | None:
    at = min((found for mark in _MARKS if (found := text.find(mark)) >= 0), default=len(text))
    while mark := _MARK.search(text, at):
        if opening := _opening(text, mark.start()):
            return opening
        run = _RUN.match(text, mark.start())
        at = run.end() if run else mark.end()
    return None


def _opening(text: str, at: int) -> Opening | None:
    before = text[max(0, at - _LONGEST_NAME) : at].rpartition("\n")[2]
    start = at
    if ahead := _LEFT_OPEN.match(text, at):  # What it opens is behind the next lines' prefixes.
        head = text[max(0, at - prefixes.LONGEST) : at].rpartition("\n")[2]
        text, at = prefixes.stripped(ahead[0], head), 0
    if text[at] == "<":
        return Opening("dense", start - len("dense")) if before.endswith("dense") else None
    if text[at] == "(":
        name = _ARGUMENT.match(text, at) and _CALLED.search(before)
        return Opening("call", start - len(name[0])) if name else None
    if before.endswith(": shape = "):
        heading = _HEADING.search(text, text.rfind("\n", 0, at) + 1)
        if heading and heading.start() < at:
            return Opening("own", heading.start())
    if _XLA_VALUE.match(text, at) and (name := _XLA_TYPE.search(before)):
        return Opening("xla", start - len(name[0]))
    if start == 0 and _OF_STRINGS.match(text):  # It is JSON, and is refused for what it holds.
        return Opening("bare", 0)
    if not _LIST.match(text, at) or _TAG.match(text, at):
        return None
    is_subscript = re.search(r"[\w\])]$", before)
    return None if is_subscript or lines.DESCRIBES.search(before) else Opening("bare", start)
