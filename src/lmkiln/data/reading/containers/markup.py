"""The text of web pages, and of EPUB and Word files, which are read by way of HTML."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import mammoth
from bs4 import UnicodeDammit
from lxml import etree

from lmkiln.data.reading.containers.members import Container, Member, Unreadable, locked, opened_zip, text_member

_NOT_TEXT = ("head", "script", "style", "template", "noscript", "svg", "rt")
_PARAGRAPHS = "p div h1 h2 h3 h4 h5 h6 blockquote pre ul ol dl table section article header footer aside figure hr"
_LINES = "li dt dd tr br caption figcaption summary address"
# While the text is gathered, these stand for the breaks between its parts. No XML text can hold them.
_CELL, _LINE, _PARAGRAPH = "\x01", "\x02", "\x03"
_BREAKS = dict.fromkeys(_PARAGRAPHS.split(), _PARAGRAPH) | dict.fromkeys(_LINES.split(), _LINE)
_BREAKS |= {"td": _CELL, "th": _CELL}
_RUN_OF_BREAKS = re.compile("[ \x01-\x03]*[\x01-\x03][ \x01-\x03]*")
_SPACES = re.compile(r"[ \t\r\n\x01-\x03]+")
_KEPT_SPACE = "\x04"
_IN_AN_ARTICLE = "ancestor::article or ancestor::main or ancestor::section"
_PAGE_FURNITURE = f"//nav | //*[@role='navigation'] | //*[self::header or self::footer][not({_IN_AN_ARTICLE})]"


def html_members(container: Container) -> Iterator[Member]:
    page = _parsed(container.file.read_bytes())
    furniture = set(page.xpath(_PAGE_FURNITURE))
    if any(element.xpath("normalize-space()") for element in furniture):
        container.left_out("has menus, or a site's header or footer, which are not read.")
    yield text_member(_paragraphs(page, furniture))


def word_members(container: Container) -> Iterator[Member]:
    opened_zip(container.file).close()
    with container.file.open("rb") as file:
        converted = mammoth.convert_to_html(file, convert_image=lambda image: [])
    if any("oMath" in message.message for message in converted.messages):
        container.left_out("has equations, which are not read.")
    page = _parsed(f"<meta charset=utf-8>{converted.value}".encode())
    links_to_notes = set(page.xpath("//a[starts-with(@href, '#footnote-') or starts-with(@href, '#endnote-')]"))
    yield text_member(_paragraphs(page, links_to_notes))


def epub_members(container: Container) -> Iterator[Member]:
    """The book's package file lists its chapters, in reading order."""
    paragraphs = []
    with opened_zip(container.file) as book:
        place = _xml(book.read("META-INF/container.xml")).find(".//{*}rootfile").get("full-path")
        package = _xml(book.read(place))
        addresses = {item.get("id"): item.get("href") for item in package.iterfind(".//{*}item")}
        encrypted = book.read("META-INF/encryption.xml") if "META-INF/encryption.xml" in book.namelist() else b""
        for name in dict.fromkeys(item.get("idref") for item in package.iterfind(".//{*}itemref")):
            if addresses[name].encode() in encrypted:
                raise locked()
            chapter = posixpath.normpath(posixpath.join(posixpath.dirname(place), unquote(addresses[name])))
            paragraphs += _paragraphs(_parsed(book.read(chapter)), set())
            container.progress()
    yield text_member(paragraphs)


def _xml(content: bytes) -> Any:
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False))


def _parsed(content: bytes) -> Any:
    text = UnicodeDammit(content, is_html=True).unicode_markup or ""
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    page = etree.fromstring(text.encode() + b"<p>", parser)  # With no element at all, there would be no tree.
    if any("depth" in error.message for error in parser.error_log):
        raise Unreadable("damaged", "nests its elements too deeply to be read. Save it as plain text.")
    return page


def _paragraphs(page: Any, unwanted: set[Any]) -> list[str]:
    """Returns the text as a browser would break it. A table has a line for each row, and tabs between its cells."""
    parts = []
    open_elements = {"pre": 0, "td": 0, "th": 0}
    walk = etree.iterwalk(page, events=("start", "end"))
    for event, element in walk:
        is_start = event == "start"
        if is_start and (element.tag in _NOT_TEXT or element in unwanted):
            walk.skip_subtree()
            continue
        if element.tag in open_elements:
            open_elements[element.tag] += 1 if is_start else -1
        mark = _BREAKS.get(element.tag, "")
        if element.tag == "p" and (open_elements["td"] or open_elements["th"]):
            mark = _CELL  # Word wraps each cell's text in a paragraph.
        text = (element.text if is_start else element.tail) or ""
        parts += [mark, text.replace(" ", _KEPT_SPACE) if open_elements["pre"] else _SPACES.sub(" ", text)]
    text = _RUN_OF_BREAKS.sub(_strongest_break, re.sub("  +", " ", "".join(parts)))
    paragraphs = text.replace(_KEPT_SPACE, " ").split(_PARAGRAPH)
    return [paragraph.strip("\n") for paragraph in paragraphs if paragraph.strip()]


def _strongest_break(run: re.Match[str]) -> str:
    if _PARAGRAPH in run[0]:
        return _PARAGRAPH
    return "\n" if _LINE in run[0] else "\t"
