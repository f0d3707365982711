"""Every relative link in the documentation leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from support import ROOT

PAGES = sorted(page for pattern in ("*.md", "docs/**/*.md", "examples/*.md") for page in ROOT.glob(pattern))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them: lower case, without punctuation, and numbered when a heading repeats."""
    headings = re.findall(r"^#+ +(.+?) *$", prose(page), flags=re.MULTILINE)
    slugs = Counter(re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", prose(page))):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and (not target.exists() or (url.fragment and url.fragment not in anchors(target))):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    assert broken_links(page) == []


def test_missing_files_and_headings_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# `load(model, ...)`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#loadmodel-", "other.md#twice-1", "#top", "https://example.org/absent#absent"]
    bad = ["absent.md", "other.md#comment", "other.md#twice-2", "#twice"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n`f[0](code)` " + " ".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(page) == bad
