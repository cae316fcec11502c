"""The reasons for not reading something in a file or folder, and which of them prevent a pass."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from tensorprint.sources import suffixes

# The only two reasons for not reading something that let a comparison pass.
NOT_TENSORS = "not tensors"
IGNORED = "ignored"

MISSING = "missing"  # the reason for a shard that the other shards' names imply

_DOCUMENTS = (
    ".md", ".rst", ".pdf", ".html", ".py", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg",
    ".jinja", ".tiktoken", ".vocab", ".spm",
)  # fmt: skip
# The files that accompany a model on a hub. Any lists of numbers in them are settings, not results.
_MODEL_FILES = re.compile(
    r"(readme|licen[cs]e|notice|copying|use_policy)(\.txt)?"
    r"|(.*config.*|vocab.*|tokenizer.*|special_tokens_map|added_tokens|trainer_state)\.json"
    r"|(vocab.*|merges)\.txt|(tokenizer|spiece|spm|sentencepiece).*\.model(\.v\d+)?"
    r"|training_args\.bin",
    re.IGNORECASE,
)


def find_blocking_items(unread: Mapping[str, str]) -> list[str]:
    """Return the unread items that prevent a pass: they may hold data, and were not ignored."""
    return [name for name, reason in unread.items() if reason not in (NOT_TENSORS, IGNORED)]


def is_document(name: str) -> bool:
    """Return whether a file's name marks it as prose, code, settings, a vocabulary or hidden."""
    file = PurePath(name)
    suffix = file.suffix.lower()
    if file.name.startswith("."):  # macOS puts a `._` file beside each one that it copies.
        return file.name.startswith("._") or suffix not in suffixes.TENSOR_FILES
    return suffix in _DOCUMENTS or bool(_MODEL_FILES.fullmatch(file.name))


# Prose and settings have a number or two between words. Three in a row look like data.
_NUMBER = rb"(?:[-+]?(?:\d{1,40}(?:\.\d{0,40})?(?:e[-+]?\d{1,4})?|nan|inf))"
_ROW_OF_NUMBERS = re.compile(
    rb"(?<![\w.:-])%s(?:[\s,;\[\](){}]{1,200}%s){2}" % (_NUMBER, _NUMBER), re.IGNORECASE
)
_MAX_FRACTIONS = 16  # A text with more is a log of results, such as the loss at each step.
MAX_PROSE_BYTES = 2**20  # A longer text is not taken for a note.


def is_prose(content: bytes) -> bool:
    """Return whether this is a short text with few decimal fractions and no row of numbers."""
    if len(content) > MAX_PROSE_BYTES or b"\0" in content or _ROW_OF_NUMBERS.search(content):
        return False
    return len(re.findall(rb"\d\.\d", content)) <= _MAX_FRACTIONS


def reason_for(name: str, content: bytes, otherwise: str) -> str:
    """Return NOT_TENSORS if an unread file is harmless, and the reason `otherwise` if not.

    `content` is the whole file, or more than `MAX_PROSE_BYTES` of its start.
    """
    may_be_prose = PurePath(name).suffix.lower() in (".txt", ".log", ".json")
    return NOT_TENSORS if is_document(name) or (may_be_prose and is_prose(content)) else otherwise


def reason_for_file(path: Path, otherwise: str) -> str:
    """Return `reason_for` a file on disk."""
    if not path.is_file():
        return NOT_TENSORS if path.name.startswith(".") else otherwise
    with path.open("rb") as file:
        return reason_for(path.name, file.read(MAX_PROSE_BYTES + 1), otherwise)
