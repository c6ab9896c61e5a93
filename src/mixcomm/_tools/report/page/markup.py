"""HTML that is safe by construction: whatever is not `Markup` is escaped."""

from html import escape


class Markup(str):
    __slots__ = ()


def element(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """In an attribute's name, write "_" for "-", and `class_` for "class"."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value or key != "class_"
    )
    inside = "".join(each if isinstance(each, Markup) else escape(each) for each in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def _attribute(value: str | float) -> str:
    return escape(value) if isinstance(value, str) else f"{round(value, 2):g}"
