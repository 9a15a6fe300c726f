"""Reading a page back, as a browser would."""

import base64
from xml.etree import ElementTree

from bs4 import BeautifulSoup

#: All that the template writes. Anything else in a page came from a user's text.
TAGS = {
    *("html", "head", "meta", "title", "style", "body", "header", "main", "nav", "section"),
    *("h1", "h2", "h3", "p", "ol", "li", "a", "span", "b", "small", "code", "pre", "div", "img"),
    *("dl", "dt", "dd", "figure", "figcaption", "table", "thead", "tbody", "tr", "th", "td"),
}
ATTRIBUTES = {
    *("lang", "charset", "http-equiv", "content", "name", "class", "id", "href", "aria-label"),
    *("scope", "colspan", "tabindex", "alt", "src"),
}


def parsed(page):
    """It fails unless the page holds only its own markup, and needs nothing from outside."""
    soup = BeautifulSoup(page.html, "html.parser")
    for tag in soup.find_all():
        assert tag.name in TAGS and set(tag.attrs) <= ATTRIBUTES, tag
        assert tag.get("href", "#").startswith("#") and tag.get("src", "data:").startswith("data:")
    (style,) = soup("style")
    assert "url(" not in style.text and "@import" not in style.text
    return soup


def section(soup, title):
    (found,) = (own for own in soup("section") if own.h2.text.split(" ", 1)[1] == title)
    return found


def rows(table):
    """Label → its cells."""
    return {row.th.text: [cell.text for cell in row("td")] for row in table.tbody("tr")}


def value(text):
    return float(text.replace("\N{MINUS SIGN}", "-").replace(",", ""))


def labels(part):
    """The texts in its figures, each of which must be sound XML."""
    images = (base64.b64decode(image["src"].partition(",")[2]) for image in part("img"))
    texts = (text for svg in images for text in ElementTree.fromstring(svg).iterfind(".//{*}text"))
    return ["".join(text.itertext()) for text in texts]
