import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    """A page without its code blocks, whose comments would look like headings."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """GitHub drops a heading's punctuation, and joins its words with hyphens."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def exists(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_in_the_manual_exists():
    links = [(page, link) for page in PAGES for link in relative_links(page)]
    assert len(links) > 100
    assert [f"{page.name}: {link}" for page, link in links if not exists(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in relative_links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_every_page_that_the_source_and_the_deployment_files_name_exists():
    named = [
        (file, link.decode())
        for folder in ("src", "deploy")
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and file.suffix != ".pyc"
        for link in re.findall(rb"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_bytes())
    ]
    assert named
    assert [f"{file}: {link}" for file, link in named if not exists(link, PAGES[0])] == []


def test_every_source_file_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert len(named) > 40
    assert [name for name in named if not (ROOT / "src/potluck" / name).exists()] == []
