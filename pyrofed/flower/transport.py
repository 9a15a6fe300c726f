"""Flower's grid as a study's transport."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from pyrofed.errors import MessageError
from pyrofed.flower.node_messages import MESSAGE_TYPE, NodeReply, NodeRequest, NodeStatus
from pyrofed.study.protocol.invitation import Enrolment
from pyrofed.study.protocol.sealing import Direction, Kind
from pyrofed.support.logs import log

#: The seconds between two looks at the SuperLink.
PAUSE = 0.25
#: The seconds before a message goes out again: first and at most after a reply that was of no use,
#: and first after no reply at all. Each wait doubles the last.
FIRST_RETRY, LAST_RETRY, FIRST_REPEAT = 2.0, 60.0, 120.0
#: A node whose site is not known gets the messages of all unplaced sites, up to this size.
MOST_UNADDRESSED_BYTES = 2**20

_TROUBLES = {
    NodeStatus.PENDING: "has had no reply from `pyrofed site` yet",
    NodeStatus.OTHER_STUDY: "serves no site of this study",
    NodeStatus.REFUSED: "refused the request as damaged or out of date",
    NodeStatus.BROKEN: "is not set up correctly; the cause is in its own log",
}


@dataclass
class _Node:
    #: Flower gives nodes no names, so each tells its site's number. The seals prove it.
    site: int | None = None
    #: The messages that it was last sent, and the messages whose replies are still of use.
    carrying: dict[int, bytes] = field(default_factory=dict)
    flights: list[str] = field(default_factory=list)
    #: When it may be sent those messages again.
    due: float = 0.0
    retry: float = FIRST_RETRY
    trouble: str | None = None


class FlowerTransport:
    """Sends each message until it is answered, and only to nodes that are online."""

    longest_pause = PAUSE

    def __init__(self, grid: Grid, enrolment: Enrolment) -> None:
        self._grid = grid
        self._study = enrolment.terms.study
        self._sites = {site.number: site for site in enrolment.sites}
        self._seals = {site.number: site.seal(enrolment.terms) for site in enrolment.sites}
        self._nodes: dict[int, _Node] = {}
        #: By site: messages to deliver, and the latest replies.
        self._undelivered: dict[int, bytes] = {}
        self._replies: dict[int, bytes] = {}
        #: By site: the message behind a reply that has not been fetched.
        self._unread: dict[int, bytes | None] = {}
        self._looked = -PAUSE

    def send(self, site: int, message: bytes) -> None:
        # A sender who has not yet seen the latest reply is not asking for another.
        if message != self._unread.get(site):
            self._undelivered[site] = message

    def fetch(self, site: int, most: int) -> bytes | None:
        self._look()
        self._unread.pop(site, None)
        return self._replies.get(site)

    def flush(self, timeout: float) -> list[str]:
        """Wait until every message is delivered. Returns the sites whose messages were not."""
        deadline = time.monotonic() + timeout
        while self._undelivered and time.monotonic() < deadline:
            time.sleep(PAUSE)
            self._look()
        return [self._sites[site].name for site in self._undelivered]

    def _look(self) -> None:
        if time.monotonic() < self._looked + PAUSE:
            return
        flights = {flight: key for key, node in self._nodes.items() for flight in node.flights}
        for reply in self._grid.pull_messages(list(flights)) if flights else ():
            if (key := flights.get(reply.metadata.reply_to_message_id)) is not None:
                self._nodes[key].flights.remove(reply.metadata.reply_to_message_id)
                self._receive(key, reply)
        # A node that has been offline may come back as another site, and has lost its messages.
        self._nodes = {key: self._nodes.get(key, _Node()) for key in self._grid.get_node_ids()}
        for key in self._nodes:
            self._dispatch(key)
        self._looked = time.monotonic()

    def _dispatch(self, key: int) -> None:
        node = self._nodes[key]
        sealed_by_site = self._due_to(self._nodes[key])
        if sealed_by_site is None:
            return
        if node.site is not None and sealed_by_site[node.site] != node.carrying.get(node.site):
            node.flights = []
            node.retry = FIRST_RETRY
        elif time.monotonic() < node.due:
            return
        request = NodeRequest(
            self._study, sealed_by_site, not any(map(self._closes, sealed_by_site.items()))
        )
        sent = self._grid.push_messages([Message(request.packed(), key, MESSAGE_TYPE)])
        node.due = time.monotonic() + FIRST_REPEAT * 2 ** len(node.flights)
        node.carrying, node.flights = (
            sealed_by_site,
            node.flights + [flight for flight in sent if flight],
        )

    def _due_to(self, node: _Node) -> dict[int, bytes] | None:
        """None if there is no reason to write to this node."""
        if node.site is not None:
            return (
                {node.site: self._undelivered[node.site]}
                if node.site in self._undelivered
                else None
            )
        placed = {other.site for other in self._nodes.values()}
        sealed_by_site = {
            site: sealed for site, sealed in self._undelivered.items() if site not in placed
        }
        if not sealed_by_site:
            return None
        return (
            sealed_by_site
            if sum(map(len, sealed_by_site.values())) <= MOST_UNADDRESSED_BYTES
            else {}
        )

    def _closes(self, addressed: tuple[int, bytes]) -> bool:
        site, sealed = addressed
        with suppress(MessageError):  # It has a payload or is damaged, so it closes nothing.
            return self._seals[site].decrypt(sealed, Direction.REQUEST, most=0).kind is Kind.CLOSE
        return False

    def _receive(self, key: int, reply: Message) -> None:
        node = self._nodes[key]
        node.due, node.retry = time.monotonic() + node.retry, min(2 * node.retry, LAST_RETRY)
        if reply.has_error():
            # Its reason is left unread: it could be the text of another app's exception.
            return self._complain(key, f"gave Flower's error {reply.error.code}")
        answer = NodeReply.of(reply.content)
        self._place(key, answer.site if answer.site in self._sites else None)
        if node.site is None or answer.delivery is not NodeStatus.DONE:
            return self._complain(key, _TROUBLES.get(answer.delivery, _TROUBLES[NodeStatus.BROKEN]))
        node.trouble = None
        if node.site in node.carrying and node.carrying[node.site] == self._undelivered.get(
            node.site
        ):
            del self._undelivered[node.site]
        if answer.sealed is not None:
            self._replies[node.site] = answer.sealed
            self._unread[node.site] = node.carrying.get(node.site)
        return None

    def _place(self, key: int, site: int | None) -> None:
        if site is not None and site != self._nodes[key].site:
            name = self._sites[site].name
            log.info("Node %d is site %r.", key, name)
            if any(node.site == site for node in self._nodes.values()):
                log.warning("Two nodes have the invitation of site %r. Stop one of them.", name)
        self._nodes[key].site = site

    def _complain(self, key: int, trouble: str) -> None:
        node = self._nodes[key]
        if trouble != node.trouble:
            owner = "" if node.site is None else f" of site {self._sites[node.site].name!r}"
            log.warning("Node %d%s %s. It will be asked again.", key, owner, trouble)
        node.trouble = trouble
