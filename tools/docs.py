"""Renders the site into _docs/, checks its links and its search, and writes README.md."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from html import unescape
from pathlib import Path
from urllib.parse import unquote, urlsplit

from site_search import add_definitions, misleading_searches

ROOT = Path(__file__).parents[1]
SITE = ROOT / "_docs"
NO_QUARTO = """Quarto is not on the path. Install it from https://quarto.org, or from conda-forge:
    micromamba create -p ./.quarto-env -c conda-forge quarto
    micromamba run -p ./.quarto-env make docs"""


@cache
def anchors(page: Path) -> set[str]:
    return set(re.findall(r'\bid="([^"]*)"', page.read_text(encoding="utf-8")))


def broken_links() -> Iterator[str]:
    for page in sorted(SITE.rglob("*.html")):
        html = re.sub(r"(?s)<script\b[^>]*>.*?</script>", "", page.read_text(encoding="utf-8"))
        for link in set(re.findall(r'<\w[^>]*? (?:href|src)="([^"]*)"', html)):
            url = urlsplit(unescape(link))
            if url.scheme or url.netloc:
                continue
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            if not target.exists() or (
                url.fragment and unquote(url.fragment) not in anchors(target)
            ):
                yield f"{page.relative_to(ROOT)} has a broken link: {link}"


def drop_widget_loaders() -> None:
    """Quarto gives any page with an HTML output two scripts for widgets, which we never store."""
    loaders = r"""<script src="[^"]*/npm/(requirejs|jquery)@[^>]*>|<script[^>]*>define\('jquery'"""
    for page in SITE.rglob("*.html"):
        html = re.sub(rf"({loaders}).*?</script>", "", page.read_text(encoding="utf-8"))
        page.write_text(html, encoding="utf-8")


def loads_from_the_web() -> Iterator[str]:
    loaders = r"<script[^>]* src=|<link[^>]* href=|@import ?(?:url\()?"
    pattern = rf"""(?:{loaders})["']((?:https?:)?//[^"']*)"""
    for page in sorted([*SITE.rglob("*.html"), *SITE.rglob("*.css")]):
        for url in re.findall(pattern, page.read_text(encoding="utf-8")):
            yield f"{page.relative_to(ROOT)} loads {url}"


def create_quarto_cache() -> None:
    """nbdev starts several Quartos at once, and one fails if two create its cache together."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.md").touch()
        subprocess.run(["quarto", "render", "empty.md", "--quiet"], cwd=folder, check=True)


def write_readme() -> None:
    subprocess.run(["nbdev-readme"], check=True)
    readme = ROOT / "README.md"
    # On the site these are pages; in the repository they are notebooks under nbs/.
    text = re.sub(
        r"\]\((?:\./)?((?:guide|tutorials|images)/)", r"](nbs/\1", readme.read_text("utf-8")
    )
    readme.write_text(re.sub(r"(\]\(nbs/[\w/]+)\.html", r"\1.ipynb", text), encoding="utf-8")


def main() -> str | None:
    if not shutil.which("quarto"):  # or nbdev would try to install it
        return NO_QUARTO
    os.environ["PYTHONPATH"] = str(ROOT)  # for tools/pages.py
    os.chdir(ROOT)
    create_quarto_cache()
    subprocess.run(["nbdev-docs"], check=True)
    write_readme()
    drop_widget_loaders()
    add_definitions(SITE)
    searches = misleading_searches(SITE) if shutil.which("chromium") else ()
    return "\n".join([*broken_links(), *loads_from_the_web(), *searches]) or None


if __name__ == "__main__":
    sys.exit(main())
