"""Parse the manual's pages: code blocks with their directives, links and anchors."""

import re
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^((?:<!--.*-->\n+)*)( *)```(\w*)\n((?:.*\n)*?)\2```$", re.M)
_DIRECTIVE = re.compile(r"<!-- (not run|run with|run as|file): (.+) -->")


@dataclass
class Block:
    line: int  # of the code's first line
    language: str
    code: str
    not_run: str | None = None  # the reason
    extra_arguments: str = ""
    file: str | None = None


def iter_blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in _BLOCK.finditer(text):
        comments, indent, language, code = match.groups()
        code = re.sub(f"^{indent}", "", code, flags=re.M)
        block = Block(text.count("\n", 0, match.start(4)) + 1, language, code)
        for comment in filter(None, comments.splitlines()):
            directive = _DIRECTIVE.fullmatch(comment)
            assert directive, f"{page.name}:{block.line}: unknown directive {comment}"
            _apply_directive(block, *directive.groups())
        yield block


def _apply_directive(block, kind, value):
    if kind == "run as":
        old, new = value.split(" -> ")
        assert old in block.code, f"line {block.line}: the block has no {old!r}"
        block.code = block.code.replace(old, new)
    elif kind == "run with":
        block.extra_arguments += f" {value}"
    else:
        setattr(block, kind.replace(" ", "_"), value)


def _read_prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def iter_links(page):
    """Yield (file, anchor) for each link within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", _read_prose(page))):
        if not re.match(r"\w+:", target):
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def get_anchors(page):
    titles = re.findall(r"^#+ (.*)", _read_prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
