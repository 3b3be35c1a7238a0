"""The manual's references to tests and to its own pages."""

import re

from manual import PAGES, ROOT


def test_every_promise_names_tests_that_exist():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("tests/*.rs"), *ROOT.glob("crates/**/*.rs")]
    defined = {name for file in files for name in re.findall(r"(?:def|fn) (\w+)", file.read_text())}
    named = set(re.findall(r"`(\w{20,})`", (ROOT / "docs/promises.md").read_text()))
    assert len(named) > 20
    assert named - defined == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
