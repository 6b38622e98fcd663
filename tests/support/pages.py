"""The manual's pages, parsed as GitHub shows them."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    where: str  # page:line
    heading: str  # the nearest above it


@dataclass
class Page:
    blocks: list[Block] = field(default_factory=list)
    spans: list[str] = field(default_factory=list)  # what stands between backticks
    links: list[str] = field(default_factory=list)
    anchors: list[str] = field(default_factory=list)


@functools.cache
def read(path):
    page, heading = Page(), ""
    tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            where = f"{path.relative_to(ROOT)}:{token.map[0] + 1}"
            page.blocks.append(Block(token.info.strip(), token.content, where, heading))
        elif token.type == "inline":
            parts = token.children
            page.spans += [part.content for part in parts if part.type == "code_inline"]
            page.links += filter(None, (p.attrGet("href") or p.attrGet("src") for p in parts))
            if before.type == "heading_open":
                heading = "".join(part.content for part in parts)
                page.anchors.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return page
