"""Sequences that have been looked at, as plain data, and that as text or as a page."""

import base64
import html
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from toolkit.datasets._show._media import Media
from toolkit.diagnostics import _api as diagnostics

_STYLE = """
h1 { font-size: 1.4rem; } h2 { font-size: 1.05rem; margin-top: 1.6rem; }
h1, h2, p, pre, article { overflow-wrap: anywhere; }
pre { white-space: pre-wrap; padding: .6rem .9rem; background: var(--panel); }
.cards { display: grid; gap: .8rem; grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); }
article { padding: .7rem; border: 1px solid var(--line); border-radius: 6px; font-size: 13px; }
article.wide { grid-column: 1 / -1; }
article h3 { margin: 0 0 .4rem; font-size: 14px; }
article p { margin: .3rem 0; }
article b { color: var(--accent); font-weight: normal; }
article img { display: block; width: 100%; max-height: 20rem; object-fit: contain;
  object-position: left; image-rendering: pixelated; }
article audio { width: 100%; max-width: 30rem; }
.words { white-space: pre-wrap; font-size: 15px; }
.muted { color: var(--muted); } .fault { color: var(--error); }
"""
_LONG_TEXT = 120


class Value(NamedTuple):
    """One key of a sequence.

    Attributes:
        type: Its dtype and shape.
        start: The start of its content, on one line.
        words: Its text or class name as it is read, where it has one.
        remarks: What is not finite in it, and what sets it apart from the rest of its batch.
    """

    key: str
    type: str
    start: str
    words: str | None = None
    remarks: str = ""
    media: tuple[Media, ...] = ()


@dataclass
class Shown:
    """One sequence. `problem` says why it cannot be read."""

    tag: str
    places: list[str] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    more_keys: int = 0
    problem: str = ""


class Section(NamedTuple):
    """Sequences under a title, which may be empty. `more` counts those that are left out."""

    title: str
    sequences: Sequence[Shown] = ()
    more: int = 0


def as_text(sections: Iterable[Section]) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in sections)


def _lines(section: Section) -> Iterator[str]:
    if section.title:
        yield section.title + ":" * bool(section.sequences)
    for one in section.sequences:
        yield f"Sequence {one.tag!r}"
        yield from (f"  in {_escaped(place)}" for place in one.places)
        for value in one.values:
            if value.type:
                yield f"  {_escaped(value.key)}: {value.type} {value.start}".rstrip()
            if value.remarks:
                yield f"    {value.remarks}"
        if one.more_keys:
            yield f"  ... and {one.more_keys} more keys"
        if one.problem:
            yield f"  cannot be read: {_escaped(one.problem)}"
    if section.more:
        yield f"... and {section.more:,} more sequences"


def _escaped(name: str) -> str:
    return name if name.isprintable() else repr(name)


def as_page(title: str, sections: Iterable[Section], preface: str = "") -> str:
    """Return a page that needs no other file. `preface` is plain text."""
    parts = [_element("h1", title), _element("pre", preface)]
    for section in sections:
        cards = "\n".join(map(_card, section.sequences))
        more = f"... and {section.more:,} more sequences" * bool(section.more)
        parts += [_element("h2", section.title), f'<div class="cards">\n{cards}\n</div>']
        parts.append(_element("p", more, "muted"))
    page: str = diagnostics.page(title, "\n".join(filter(None, parts)), _STYLE)
    return page


def _card(one: Shown) -> str:
    parts = [_element("h3", one.tag)]
    for value in one.values:
        name = f"{_element('b', value.key)} {_element('span', value.type, 'muted')}"
        if value.words is not None:
            parts.append(f"<p>{name} {_element('span', value.words, 'words')}</p>")
        else:
            parts.append(f"<p>{name} {_element('span', '' if value.media else value.start)}</p>")
        parts += [_embedded(media, f"{value.key} of {one.tag}") for media in value.media]
        parts.append(_element("p", value.remarks, "muted"))
    parts.append(_element("p", f"... and {one.more_keys} more keys" * bool(one.more_keys), "muted"))
    parts.append(_element("p", one.problem and f"cannot be read: {one.problem}", "fault"))
    parts += [_element("p", f"in {place}", "muted") for place in one.places]
    is_wide = any(len(value.words or "") > _LONG_TEXT for value in one.values)
    return ('<article class="wide">' if is_wide else "<article>") + "".join(parts) + "</article>"


def _embedded(media: Media, name: str) -> str:
    source = f'src="data:{media.type};base64,{base64.b64encode(media.content).decode()}"'
    if media.type.startswith("image/"):
        element = f'<img {source} alt="{html.escape(name)}">'
    else:
        element = f'<audio controls {source} aria-label="{html.escape(name)}"></audio>'
    return element + _element("p", media.note, "muted")


def _element(name: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return text and f"<{name}{attribute}>{html.escape(text)}</{name}>"
