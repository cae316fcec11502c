"""What a file or folder holds besides its tensors, and which of that stands in the way of a pass."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from tensorprint.sources import suffixes

# The only two reasons for not reading something that let a comparison pass.
NOT_TENSORS, IGNORED = "not tensors", "ignored"

_DOCUMENTS = (
    ".md", ".rst", ".pdf", ".html", ".py", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg",
    ".jinja", ".tiktoken", ".vocab", ".spm",
)  # fmt: skip
# As the model hubs name them. They may hold lists of numbers, which are settings and not results.
_MODEL_FILES = re.compile(
    r"(readme|licen[cs]e|notice|copying|use_policy)(\.txt)?"
    r"|(.*config.*|vocab.*|tokenizer.*|special_tokens_map|added_tokens|trainer_state)\.json"
    r"|(vocab.*|merges)\.txt|(tokenizer|spiece|spm|sentencepiece).*\.model(\.v\d+)?"
    r"|training_args\.bin",
    re.IGNORECASE,
)


def obstacles(unread: Mapping[str, str]) -> list[str]:
    """The names that may hold data, and that the user has not chosen to ignore."""
    return [name for name, reason in unread.items() if reason not in (NOT_TENSORS, IGNORED)]


def is_document(name: str) -> bool:
    """Whether a file's name shows it to be prose, code, settings, a vocabulary or a tool's own."""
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
_MOST_FRACTIONS = 16  # More are a log of results, such as a loss for each step.
LONGEST_PROSE = 2**20  # bytes; a longer text is not taken for a note


def is_prose(content: bytes) -> bool:
    """Whether this is a short text with few fractions, and no row of numbers."""
    if len(content) > LONGEST_PROSE or b"\0" in content or _ROW_OF_NUMBERS.search(content):
        return False
    return len(re.findall(rb"\d\.\d", content)) <= _MOST_FRACTIONS


def reason_for(name: str, content: bytes, otherwise: str) -> str:
    """Why a file that is no tensor was not read. `content` is its start, past `LONGEST_PROSE`."""
    may_be_prose = PurePath(name).suffix.lower() in (".txt", ".log", ".json")
    return NOT_TENSORS if is_document(name) or (may_be_prose and is_prose(content)) else otherwise


def reason_for_file(path: Path, otherwise: str) -> str:
    if not path.is_file():
        return NOT_TENSORS if path.name.startswith(".") else otherwise
    with path.open("rb") as file:
        return reason_for(path.name, file.read(LONGEST_PROSE + 1), otherwise)
