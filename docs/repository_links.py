"""An MkDocs hook for links to files of the repository that are outside docs/, and so outside the built site."""

import re
from pathlib import Path
from typing import Any

LINK_UPWARDS = re.compile(r"\[(?P<text>[^\]]+)\]\((?P<path>\.\./[^)#]*)[^)]*\)")


def on_page_markdown(markdown: str, *, page: Any, config: Any, **_: Any) -> str:
    """Keep only the text of such a link. One to a file that does not exist stays, so that the build reports it."""
    folder = Path(page.file.abs_src_path).parent

    def replacement(link: re.Match[str]) -> str:
        target = (folder / link["path"]).resolve()
        is_outside = target.exists() and not target.is_relative_to(Path(config.docs_dir).resolve())
        return link["text"] if is_outside else link[0]

    return LINK_UPWARDS.sub(replacement, markdown)
