"""MkDocs hooks that make links to files outside `docs/` work on the site, as they do in the repository.

Each linked file is published under `source/`: a notebook as a download, Markdown as a page, and any
other file as a page of code.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()\.\./[^)#]+(?=[)#])")
LANGUAGES = {".py": "python", ".js": "javascript", ".yaml": "yaml", ".cff": "yaml", ".toml": "toml"}


def outside_file(page: File, link: str) -> Path | None:
    """The file outside `docs/` that `link` names, relative to the repository's root."""
    target = (DOCS / page.src_uri).parent.joinpath(link).resolve()
    if target.is_file() and target.is_relative_to(ROOT) and not target.is_relative_to(DOCS):
        return target.relative_to(ROOT)
    return None


def site_uri(path: Path) -> str:
    visible = path.as_posix().removeprefix(".")  # servers hide folders such as `.ci`
    return f"source/{visible}" + ("" if path.suffix in (".ipynb", ".md") else ".md")


def on_files(files, config):
    pages = files.documentation_pages()
    linked = {outside_file(page, link) for page in pages for link in LINK.findall(page.content_string)}
    for path in sorted(linked - {None}):
        content = (ROOT / path).read_text(encoding="utf-8")
        if path.suffix == ".md":
            content = content.replace("](docs/", "](../")
        elif path.suffix != ".ipynb":
            header = f"---\nsearch: {{exclude: true}}\nhide: [navigation, toc]\n---\n# `{path.as_posix()}`"
            language = LANGUAGES.get(path.suffix, "text")
            content = f'{header}\n\n``````{language} linenums="1"\n{content}\n``````\n'
        files.append(
            File.generated(config, site_uri(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown, page, config, files):
    def relink(match: re.Match[str]) -> str:
        path = outside_file(page.file, match[0])
        if path is None:
            return match[0]
        return Path(os.path.relpath(site_uri(path), Path(page.file.src_uri).parent)).as_posix()

    # A search for a key or a tag should find its definition first.
    if page.file.src_uri in ("configuration.md", "metrics.md"):
        page.meta["search"] = {"boost": 3}
    return markdown if page.file.generated_by else LINK.sub(relink, markdown)
