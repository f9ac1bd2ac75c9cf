"""The README and the pages under docs/: their code runs, their links lead somewhere, and the API
reference is fresh."""

import itertools
import os
import re
import runpy
import sys
import textwrap
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from support import ROOT
from support.store_servers import reserved_port

import pgsdk

PAGES = {
    path: MarkdownIt("commonmark").enable("table").parse(path.read_text())
    for path in [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(excerpts):
    return [
        pytest.param(token.content, id=f"{path.name}:{token.map[0] + 1}")
        for path, tokens in PAGES.items()
        for token in tokens
        if token.type == "fence"
        and re.match(r"(python|py)\b", token.info.strip().lower())
        and ('title="excerpt"' in token.info) == excerpts
    ]


def run_program(store, rank, size, path, port):
    if size > 1:
        launcher = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        os.environ.update({name: str(value) for name, value in launcher.items()})
    os.chdir(path.parent)
    sys.argv = [str(path)]
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("code", blocks(excerpts=False))
def test_each_program_runs(code, tmp_path, monkeypatch):
    """One that asks for its rank is started twice, as a launcher would. 29500 is any free port."""
    monkeypatch.setenv("PGSDK_HOST", "127.0.0.1")
    size = 2 if re.search(r'environ\["RANK"\]|from_env\(', code) else 1
    with reserved_port() as port:
        (path := tmp_path / "program.py").write_text(code.replace("29500", str(port)))
        pgsdk.testing.launch(run_program, size, args=(path, port))


def is_piece(code, text):
    """Whole lines, at any one depth of indentation."""
    lines, count = text.splitlines(), len(code.splitlines())
    pieces = ("\n".join(lines[start : start + count]) for start in range(len(lines)))
    return textwrap.dedent(code).strip("\n") in (textwrap.dedent(p).strip("\n") for p in pieces)


@pytest.mark.parametrize("code", blocks(excerpts=True))
def test_each_excerpt_is_a_piece_of_an_example(code):
    assert any(is_piece(code, path.read_text()) for path in ROOT.glob("examples/**/*.py"))


def anchors(tokens):
    """As GitHub makes them."""
    seen = Counter()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(path):
    """The files and anchors that a page points to."""
    for child in (child for token in PAGES[path] for child in token.children or ()):
        target = child.attrGet("href") or child.attrGet("src")
        if target and not (url := urlsplit(target)).scheme:
            yield (path.parent / unquote(url.path or path.name)).resolve(), unquote(url.fragment)


def test_each_link_leads_somewhere():
    known = {path.resolve(): set(anchors(tokens)) for path, tokens in PAGES.items()}
    broken = [
        f"{path.name}: {target.name}#{anchor}"
        for path in PAGES
        for target, anchor in links(path)
        if not target.exists() or (anchor and anchor not in known.get(target, ()))
    ]
    assert broken == []


def test_the_api_reference_is_whole_and_fresh():
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    page = generator["render"]()
    sections = re.split(r"^#+ ", page, flags=re.MULTILINE)
    assert [s.split()[0] for s in sections if generator["UNDOCUMENTED"] in s] == []
    assert generator["PAGE"].read_text() == page, "run `make docs`"
