"""MkDocs hook that lays out the site like the repository, so that the same relative links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
PAGE_PATTERNS = "*.md", "docs/*.md", "datasets/*.md", "results/*.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replace the contents of `docs_dir` with all pages of the repository and the files that they link to."""
    pages = [page for pattern in PAGE_PATTERNS for page in ROOT.glob(pattern)]
    linked_paths = [
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8"))
    ]
    repository_files = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for path in sorted({*pages, *linked_paths})
        if path.is_file()
    ]
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*theme_files, *repository_files])
