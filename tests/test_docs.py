"""Runs the examples of the README and the manual. To rewrite their output, set UPDATE_GOLDEN=1.

A page's blocks run in order in one namespace: `python` ones as they are, and `pycon` and `console`
ones with the output that they show. A last line of `[...]` cuts an output short.
"""

import os
import re
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp
from tensorprint import harness, tosa

pytestmark = pytest.mark.framework

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon|console)\n(.*?)^```$", re.M | re.S)
CUT = "[...]\n"
PROMPTED = {"pycon": r"^>>> .*\n(?:\.\.\.(?: .*)?\n)*", "console": r"^\$ .*\n"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, cli, capsys, monkeypatch):
    names = {"tp": tp, "np": np, "ml_dtypes": ml_dtypes, "__name__": "example"}
    monkeypatch.setattr("tensorprint.sources.resolve._registered", {})

    def output(entry):
        if entry.startswith("$ tensorprint"):
            return "".join(cli(*shlex.split(entry)[2:])[1:])
        source = "".join(f"{line[4:]}\n" for line in entry.splitlines())
        try:
            exec(compile(source, page.name, "single"), names)
        except (tp.TensorPrintError, tp.MismatchError) as error:
            print(f"Traceback (most recent call last):\n  ...\n{type(error).__name__}: {error}")
        return capsys.readouterr().out

    def rerun(block):
        language, body = block.groups()
        if language == "python":
            exec(compile(body, page.name, "exec"), names)
            return block[0]
        parts = re.split(f"({PROMPTED[language]})", body, flags=re.M)[1:]
        for nth in range(1, len(parts), 2):
            lines = output(parts[nth - 1]).splitlines(keepends=True)
            if parts[nth].endswith(CUT):
                lines[parts[nth].count("\n") - 1 :] = [CUT]
            parts[nth] = "".join(lines)
        return f"```{language}\n{''.join(parts)}```"

    fresh = BLOCK.sub(rerun, page.read_text("utf-8"))
    if os.environ.get("UPDATE_GOLDEN"):
        page.write_text(fresh, "utf-8")
    assert fresh == page.read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    broken = []
    for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_public_name_has_an_example():
    examples = "".join(
        block[2] for page in PAGES for block in BLOCK.finditer(page.read_text("utf-8"))
    )
    public = {*tp.__all__, *harness.__all__, *tosa.__all__}
    assert public - set(re.findall(r"\w+", examples)) == set()


def test_the_gallery_shows_each_kind_under_its_heading():
    """The page's own helper prints the kinds that were found."""
    sections = re.split(
        r"^### `(\w+)`", (ROOT / "docs" / "diagnosis.md").read_text("utf-8"), flags=re.M
    )
    shown = {
        kind: re.search(r"^\['(\w+)'", text, re.M)[1]
        for kind, text in zip(sections[1::2], sections[2::2], strict=True)
    }
    assert len(shown) == 15
    assert list(shown) == list(shown.values())
