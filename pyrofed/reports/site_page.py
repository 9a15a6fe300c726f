"""`site_report`: the page of what a site sent."""

from __future__ import annotations

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

from pyrofed.errors import require
from pyrofed.io.atomic import FilePath
from pyrofed.plans.document import Consent
from pyrofed.reports.blocks import Block, Caution, Code, Facts, Listing, Row, Section, Table
from pyrofed.reports.page import Page, render
from pyrofed.reports.sent import SITES, TOTAL, Content, Sent, read_log, replies
from pyrofed.reports.study_page import consent_facts
from pyrofed.reports.wording import counted, sentence
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.terms import document_of
from pyrofed.study.site.consent_form import describe_invitation
from pyrofed.study.site.inspection import describe_message
from pyrofed.study.site.state import SITE_STATE, STATE_FILE, usual_folder
from pyrofed.study.site.withdrawal import has_withdrawn

READERS = {
    TOTAL: "“In total” means masked: only the sum over the sites can be read.",
    SITES: "From the census, the coordinator also "
    "learns the total of all sites' rows, and of those left out.",
}


def site_report(
    invitation: FilePath,
    path: FilePath | None = None,
    *,
    folder: FilePath | None = None,
    contents: bool = False,
) -> Page:
    """One HTML page of all that a site has sent, for those who answer for its data.

    It holds no key, no error's text, and by default none of the site's own figures.

    Args:
        invitation: The site's latest invitation.
        path: Where to save it, if anywhere. The name must end in .html.
        folder: Where the site keeps its state. The default is beside the invitation.
        contents: Whether to show what each reply holds with its masks off, as `pyrofed inspect`
            does. The page must then stay at the site.
    """
    opened = Invitation.read(invitation)
    state = Path(folder or usual_folder(invitation, opened)).expanduser()
    events = read_log(state)
    _require_latest(opened, state / STATE_FILE)
    sent = replies(opened, state, events)
    sections = [
        Section("What left the site", [_kinds(sent)]),
        Section("Each reply", [_each(sent)]),
        Section("What the site declined or refused", _incidents(events)),
        Section(
            "What the site was asked for", [Listing("Its invitation", describe_invitation(opened))]
        ),
        Section("The contents of each reply", _contents(opened, state, sent) if contents else []),
    ]
    opening: list[Block] = [Facts(_about(opened, state, sent)), *_cautions(events, sent, contents)]
    title = f"What {opened.site.name} sent"
    html = render("Site report", title, opening, [own for own in sections if own.blocks])
    page = Page(html, is_private=contents)
    if path is not None:
        page.save(path)
    return page


def _require_latest(invitation: Invitation, state: Path) -> None:
    """An earlier one would show terms that no longer hold, and could not take later masks off."""
    terms = invitation.terms
    known = {terms.digest, *(amendment.replaces for amendment in terms.amendments)}
    require(
        not state.exists() or SITE_STATE.read(state).terms in known,
        f"The site in {str(state.parent)!r} last ran with another invitation. Give the latest.",
    )


def _about(invitation: Invitation, state: Path, sent: list[Sent]) -> dict[str, str]:
    document = document_of(invitation.terms)
    consent = document.consent if document else Consent()
    length = sum(reply.length for reply in sent)
    return {
        "Study": consent.title or Code(invitation.terms.study),
        **consent_facts(consent),
        "Sent": f"{counted(len(sent), 'reply', 'replies')}, of {length:,} bytes in all",
        "Period": f"{_time(sent[0].time)} to {_time(sent[-1].time)} UTC" if sent else "",
        "Standing": "This site has withdrawn." * has_withdrawn(state, invitation),
    }


def _cautions(events: list[dict[str, Any]], sent: list[Sent], contents: bool) -> list[Caution]:
    texts = [
        "This page shows the site's own figures without masks. Keep it at the site."
    ] * contents
    if unopened := sum(bool(reply.trouble) for reply in sent):
        texts.append(f"{counted(unopened, 'reply', 'replies')} could not be checked: see below.")
    damaged = (event["line"] for event in events if event["event"] == "damaged")
    texts += [f"Line {line} of the log is damaged, so a reply may be unlisted." for line in damaged]
    return list(map(Caution, texts))


def _kinds(sent: list[Sent]) -> Table:
    counts: Counter[Content] = Counter(content for reply in sent for content in reply.contents)
    rows = [
        Row(own.what, [sentence(own.detail), own.reader, f"{count:,}"])
        for own, count in counts.items()
    ]
    notes = [note for reader, note in READERS.items() if any(c.reader == reader for c in counts)]
    caption = "The kinds of content, as read from the site's copies of its replies."
    return Table(
        caption, ["Content", "What it is", "Who can read it", "Replies"], rows, notes, worded=2
    )


def _each(sent: list[Sent]) -> Table:
    rows = []
    for reply in sent:
        parts = (own.what + f" (×{n})" * (n > 1) for own, n in reply.contents.items())
        cells = [reply.trouble or "\n".join(parts), Code(reply.sha256[:12]), f"{reply.length:,}"]
        rows.append(Row(Code(_time(reply.time)), cells))
    note = (
        "Each copy in the site's folder “sent” was checked against the SHA-256 in its log, of "
        "which the start is shown. “pyrofed inspect INVITATION FILE” prints every field of one."
    )
    headings = ["Released (UTC)", "Content", "SHA-256", "Bytes"]
    return Table("The replies, in order.", headings, rows, [note], worded=2)


def _incidents(events: list[dict[str, Any]]) -> list[Block]:
    """An error's text may quote rows, so it stays in the log."""
    rows = [
        Row(Code(_time(event["time"])), [words.format_map(event)])
        for event in events
        for kind, words in (
            ("failed", "Declined a request or failed at it, with the code “{code}”."),
            ("refused", "Refused a request as {reason}, and sent nothing."),
        )
        if event["event"] == kind
    ]
    headings = ["Time (UTC)", "The site"]
    return [Table("The details are in the site's log.", headings, rows, worded=1)] if rows else []


def _contents(invitation: Invitation, state: Path, sent: list[Sent]) -> list[Block]:
    return [
        Listing(
            reply.file, describe_message(invitation, reply.message, reply.request, folder=state)
        )
        for reply in sent
        if not reply.trouble
    ]


def _time(logged: str) -> str:
    return f"{datetime.fromisoformat(logged):%Y-%m-%d %H:%M}"
