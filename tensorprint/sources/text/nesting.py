"""Parsing nested lists of numbers, which all the bracketed forms share.

    list = "[" [item {[","] item} [","]] "]"       item = number | list

Braces serve as brackets. A recursive parser would be slow in Python. So the text is reduced to a
skeleton such as `[[n,n][n,n]]`, a shape is read off its first items, and the skeleton is compared
with the one that this shape would give.
"""

from __future__ import annotations

import re

import numpy as np

from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.text import tokens
from tensorprint.sources.text.tokens import Cells, ParseError, TensorText

_OPEN, _CLOSE, _COMMA, _WORD, _SPACE = b"[],n "
_MARKS = dict(zip(b"[{]}, \t\n", b"[[]],   ", strict=True))
# A table for `bytes.translate` that turns each character into one of those five marks.
_CLASSES = bytes(_MARKS.get(code, _WORD) for code in range(256))
_TO_SPACES = bytes.maketrans(b"[]{},", b"     ")
_TOO_DEEP = re.compile(rf"(?:[\[{{]\s*){{{MAX_RANK + 1}}}")
_COMMENT = re.compile(r"/\*[^*\n]*\*/")  # XLA's /*i0=0*/
_SIGNED = rf"[+-]?{tokens.UNSIGNED}"
_COMPLEX_PAIR = re.compile(
    rf"\(({_SIGNED}), ?(?:\+|(-))?({tokens.UNSIGNED})\)", re.ASCII
)  # MLIR's and XLA's
_COMPLEX_IN_PARENTHESES = re.compile(r"\(([^\s()]+j)\)")  # Python's and savetxt's
_PADDING_IN_COMPLEX = re.compile(
    r"(?<=[\d.nf]) +(?=[+-](?:[\d.]+(?:e[+-]\d+)?|nan|inf)j)"
)  # NumPy's


def join_complex_parts(text: str) -> str:
    """Rewrite each complex number as one word, such as `1+2j`."""
    if "(" in text:
        text = _COMPLEX_PAIR.sub(lambda pair: f"{pair[1]}{pair[2] or '+'}{pair[3]}j", text)
        text = strip_complex_parentheses(text)
    return _PADDING_IN_COMPLEX.sub("", text) if "j" in text else text


def strip_complex_parentheses(text: str) -> str:
    """Rewrite each `(1+2j)` as `1+2j`."""
    return _COMPLEX_IN_PARENTHESES.sub(r"\1", text)


def parse_list(text: str, line: int) -> TensorText:
    """Parse the nested list that `text` starts with."""
    if _TOO_DEEP.match(text):
        raise ParseError(line, f"the lists are nested over {MAX_RANK} deep, the limit of axes")
    if "*" in text:
        text = _COMMENT.sub(" ", text)
    marks, positions = _find_marks(text)
    brackets = np.flatnonzero((marks == _OPEN) | (marks == _CLOSE))
    depths = np.cumsum(np.where(marks[brackets] == _OPEN, 1, -1))
    is_closed = not depths.all()  # The list ends where the depth first returns to 0.
    count = int(brackets[(depths == 0).argmax()]) + 1 if is_closed else marks.size
    end = int(positions[count - 1]) + 1 if is_closed else len(text)
    body, marks, positions = text[:end], marks[:count], positions[:count]
    if (".." in body or "…" in body) and (dots := tokens.ELLIPSIS.search(body)):
        raise tokens.elision_error(line + body.count("\n", 0, dots.start()))
    if not is_closed:
        raise ParseError(
            line, "the bracket that opens here is never closed; the text may be cut short"
        )
    if (joined := join_complex_parts(body)) != body:
        body = joined
        marks, positions = _find_marks(body)
    cells = Cells(body.encode(errors="replace").translate(_TO_SPACES).decode(), line)
    return TensorText(cells, _measure_shape(marks, positions, body, line), text[end:])


def _find_marks(text: str) -> tuple[Array, Array]:
    """Return a mark for each bracket, comma and word in `text`, and the position of each."""
    classes = np.frombuffer(text.encode("ascii", "replace").translate(_CLASSES), np.uint8)
    is_kept = classes != _SPACE
    is_word = classes == _WORD
    is_kept[1:] ^= is_word[1:] & is_word[:-1]  # Keep only a word's first character.
    positions = np.flatnonzero(is_kept)
    return classes[positions], positions


def _measure_shape(marks: Array, positions: Array, body: str, line: int) -> Shape:
    """Return the shape of the list `body`, given its marks, or raise an error if it is irregular."""
    # A comma between two lists, or after a list's last item, is optional and is dropped.
    before, after = marks[:-2], marks[2:]
    is_optional = np.zeros(marks.size, bool)
    is_optional[1:-1] = (marks[1:-1] == _COMMA) & (
        ((before == _CLOSE) & (after == _OPEN)) | ((before != _OPEN) & (after == _CLOSE))
    )
    skeleton = marks[~is_optional].tobytes()
    shape, regular = _guess_shape(skeleton)
    if skeleton == regular:
        return shape
    common = min(len(skeleton), len(regular))
    differs = np.frombuffer(skeleton, np.uint8, common) != np.frombuffer(regular, np.uint8, common)
    first = int(differs.argmax())
    position = int(positions[~is_optional][first])
    line += body.count("\n", 0, position)
    line_text = body[body.rfind("\n", 0, position) + 1 :].partition("\n")[0]
    for word in re.findall(r"[^\s,\[\]{}]+", line_text):
        if not re.fullmatch(tokens.NUMBER, word):
            raise ParseError(line, f"{tokens.quote(word)} is not a number")
    differing = {skeleton[first], regular[first]}
    if _COMMA in differing and _CLOSE not in differing:
        raise ParseError(
            line, "a comma is missing or is one too many; decimal commas are not read in lists"
        )
    raise ParseError(
        line,
        f"the lists are ragged: one here is unlike the first, whose rows have {shape[-1]} numbers",
    )


def _guess_shape(skeleton: bytes) -> tuple[Shape, bytes]:
    """Read a shape off the first list at each depth. Return it with the skeleton that it implies."""
    rank = len(skeleton) - len(skeleton.lstrip(b"["))
    shape = [skeleton.count(b"n", rank, skeleton.index(b"]"))]
    has_commas = skeleton[rank + 1 : rank + 2] == b","
    row = b",".join([b"n"] * shape[0]) if has_commas else b"n" * shape[0]
    regular = b"[" + row + b"]"
    for depth in range(2, rank + 1):
        # The first list with `depth` levels ends at the first run of that many closing brackets.
        start, end = rank - depth, skeleton.find(b"]" * depth) + depth
        length = end - start
        shape.insert(0, max(1, -(-(length - 2) // len(regular))) if length > depth else 1)
        regular = b"[" + regular * shape[0] + b"]"
    return tuple(shape), regular
