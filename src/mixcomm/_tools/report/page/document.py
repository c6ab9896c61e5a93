"""The frame and the parts that all pages share. A page loads nothing and runs no script."""

from collections.abc import Iterable
from importlib.resources import files
from typing import TextIO

from mixcomm._tools.report.page.markup import Markup, element

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def write_document(title: str, body: Iterable[Markup], file: TextIO) -> None:
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    file.write(_HEAD + element("title", title))
    file.write(f"\n<style>\n{style}</style>\n<body>\n")
    file.writelines(f"{part}\n" for part in body)
    file.write("</body>\n</html>\n")


def figure(title: str, note: str, picture: Markup) -> Markup:
    return element("figure", element("figcaption", title, element("small", note)), picture)


def article(
    kind: str, source: str, severity: str, summary: str, advice: str, evidence: str
) -> Markup:
    """A finding."""
    texts = {"summary": summary, "advice": advice, "evidence": evidence}
    return element(
        "article",
        element("h3", kind, element("small", source)),
        element(
            "div",
            *(element("p", *_with_code(text), class_=name) for name, text in texts.items() if text),
        ),
        class_=severity,
    )


def _with_code(text: str) -> list[str]:
    """Commands stand in backticks."""
    return [element("code", part) if at % 2 else part for at, part in enumerate(text.split("`"))]
