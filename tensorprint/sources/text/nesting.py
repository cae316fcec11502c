"""The one grammar of every bracketed form.

    list = "[" [item {[","] item} [","]] "]"       item = number | list

Braces serve as brackets. Rather than descend, it reduces the text to a skeleton such as
`[[n,n][n,n]]`, reads the shape off its first items, and compares it with what that shape would give.
"""

from __future__ import annotations

import re

import numpy as np

from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.text import words
from tensorprint.sources.text.words import Cells, Found, refusal

_OPEN, _CLOSE, _COMMA, _WORD, _SPACE = b"[],n "
_MARKS = dict(zip(b"[{]}, \t\n", b"[[]],   ", strict=True))
_CLASSES = bytes(_MARKS.get(code, _WORD) for code in range(256))
_TO_SPACES = bytes.maketrans(b"[]{},", b"     ")
_TOO_DEEP = re.compile(rf"(?:[\[{{]\s*){{{MAX_RANK + 1}}}")
_COMMENT = re.compile(r"/\*[^*\n]*\*/")  # XLA's /*i0=0*/
_PART = rf"[+-]?{words.SIZE}"
_PAIR = re.compile(rf"\(({_PART}), ?(?:\+|(-))?({words.SIZE})\)", re.ASCII)  # MLIR's and XLA's
_ENCLOSED = re.compile(r"\(([^\s()]+j)\)")  # Python's and savetxt's
_PADDED = re.compile(r"(?<=[\d.nf]) +(?=[+-](?:[\d.]+(?:e[+-]\d+)?|nan|inf)j)")  # NumPy's


def whole_numbers(text: str) -> str:
    """With each complex number as one word."""
    if "(" in text:
        text = _PAIR.sub(lambda pair: f"{pair[1]}{pair[2] or '+'}{pair[3]}j", text)
        text = without_parentheses(text)
    return _PADDED.sub("", text) if "j" in text else text


def without_parentheses(text: str) -> str:
    return _ENCLOSED.sub(r"\1", text)


def nested(text: str, line: int) -> Found:
    """The list that `text` starts with."""
    if _TOO_DEEP.match(text):
        raise refusal(line, f"the lists are nested over {MAX_RANK} deep, the limit of axes")
    if "*" in text:
        text = _COMMENT.sub(" ", text)
    marks, places = _skeleton(text)
    brackets = np.flatnonzero((marks == _OPEN) | (marks == _CLOSE))
    depths = np.cumsum(np.where(marks[brackets] == _OPEN, 1, -1))
    is_closed = not depths.all()
    count = int(brackets[(depths == 0).argmax()]) + 1 if is_closed else marks.size
    end = int(places[count - 1]) + 1 if is_closed else len(text)
    body, marks, places = text[:end], marks[:count], places[:count]
    if (".." in body or "…" in body) and (dots := words.ELLIPSIS.search(body)):
        raise words.elided(line + body.count("\n", 0, dots.start()))
    if not is_closed:
        raise refusal(
            line, "the bracket that opens here is never closed; the text may be cut short"
        )
    if (joined := whole_numbers(body)) != body:
        body, (marks, places) = joined, _skeleton(joined)
    cells = Cells(body.encode(errors="replace").translate(_TO_SPACES).decode(), line)
    return Found(cells, _shape(marks, places, body, line), text[end:])


def _skeleton(text: str) -> tuple[Array, Array]:
    """A mark for each bracket, comma and word, and where in the text each is."""
    classes = np.frombuffer(text.encode("ascii", "replace").translate(_CLASSES), np.uint8)
    is_kept = classes != _SPACE
    is_word = classes == _WORD
    is_kept[1:] ^= is_word[1:] & is_word[:-1]
    places = np.flatnonzero(is_kept)
    return classes[places], places


def _shape(marks: Array, places: Array, body: str, line: int) -> Shape:
    before, after = marks[:-2], marks[2:]
    is_idle = np.zeros(marks.size, bool)  # commas between lists, and after a list's last item
    is_idle[1:-1] = (marks[1:-1] == _COMMA) & (
        ((before == _CLOSE) & (after == _OPEN)) | ((before != _OPEN) & (after == _CLOSE))
    )
    skeleton = marks[~is_idle].tobytes()
    rank = len(skeleton) - len(skeleton.lstrip(b"["))
    shape = [skeleton.count(b"n", rank, skeleton.index(b"]"))]
    between = b"," if skeleton[rank + 1 : rank + 2] == b"," else b""
    regular = (
        b"[" + between.join([b"n"] * shape[0]) + b"]" if between else b"[%b]" % (b"n" * shape[0])
    )
    for depth in range(2, rank + 1):
        length = skeleton.find(b"]" * depth) + depth - (rank - depth)
        shape.insert(0, max(1, -(-(length - 2) // len(regular))) if length > depth else 1)
        regular = b"[" + regular * shape[0] + b"]"
    if skeleton == regular:
        return tuple(shape)
    common = min(len(skeleton), len(regular))
    ours, theirs = (np.frombuffer(each, np.uint8, common) for each in (skeleton, regular))
    at = int((ours != theirs).argmax())
    place = int(places[~is_idle][at])
    line += body.count("\n", 0, place)
    start = body.rfind("\n", 0, place) + 1
    for word in re.findall(r"[^\s,\[\]{}]+", body[start:].partition("\n")[0]):
        if not re.fullmatch(words.NUMBER, word):
            raise refusal(line, f"{words.quoted(word)} is not a number")
    pair = {skeleton[at], regular[at]}
    if _COMMA in pair and _CLOSE not in pair:
        raise refusal(
            line, "a comma is missing or is one too many; decimal commas are not read in lists"
        )
    raise refusal(
        line,
        f"the lists are ragged: one here is unlike the first, whose rows have {shape[-1]} numbers",
    )
