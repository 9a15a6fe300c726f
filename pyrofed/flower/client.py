"""The ClientApp. Flower starts a new process for each message, so it keeps nothing in memory."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from pyrofed.errors import MessageError, require
from pyrofed.flower.node_messages import NodeReply, NodeRequest, NodeStatus
from pyrofed.study.protocol.invitation import Invitation, stem
from pyrofed.study.protocol.sealing import MOST_READ, Direction, stated_serial
from pyrofed.study.protocol.transport import FolderTransport, Polling
from pyrofed.tables.options import TableOptions

#: The seconds for which a node waits for `pyrofed site`, before it reports that no reply has come.
PATIENCE = 60.0

app = ClientApp()


@app.query("pyrofed")
def carry(message: Message, context: Context) -> Message:
    try:
        incoming = NodeRequest.of(message.content)
        config = context.node_config
        answer = _hand_over(incoming, config) if "exchange" in config else _answer(incoming, config)
    except Exception:
        # Flower would send the exception's text, which may quote a row, to the SuperLink.
        traceback.print_exc()
        answer = NodeReply(NodeStatus.BROKEN)
    return Message(answer.packed(), reply_to=message)


def _hand_over(incoming: NodeRequest, config: Mapping[str, Any]) -> NodeReply:
    """Pass the message through a folder to `pyrofed site`. This needs no key and no rows."""
    folder = Path(config["exchange"]).expanduser()
    require(folder.is_dir(), f"The node's `exchange`, {str(folder)!r}, is not a folder.")
    # A site writes its first reply as soon as it starts, and the file's name has its number.
    prefix = stem(incoming.study, 0).removesuffix("0")
    names = [path.stem for path in folder.iterdir() if path.suffix == ".reply"]
    sites = [int(name.removeprefix(prefix)) for name in names if name.startswith(prefix)]
    if not sites:
        return NodeReply(NodeStatus.OTHER_STUDY)
    require(len(sites) == 1, f"Several sites use {str(folder)!r}. Give each a folder and a node.")
    site = sites[0]
    transport = FolderTransport(str(folder), incoming.study, Direction.REQUEST)
    if (request := incoming.sealed_by_site.get(site)) is None:
        return NodeReply(NodeStatus.DONE, site)
    transport.send(site, request)
    if not incoming.wants_reply:
        return NodeReply(NodeStatus.DONE, site)
    for _ in Polling(transport).looks(PATIENCE):
        reply = transport.fetch(site, MOST_READ)
        if reply and stated_serial(reply) >= stated_serial(request):
            return NodeReply(NodeStatus.DONE, site, reply)
    return NodeReply(NodeStatus.PENDING, site)


def _answer(incoming: NodeRequest, config: Mapping[str, Any]) -> NodeReply:
    """Be the site, for the length of one message."""
    require(
        {"invitation", "data"} <= set(config),
        "--node-config must give `exchange`, or else `invitation`, `data` and any `model`.",
    )
    invitation = Invitation.read(config["invitation"])
    if invitation.terms.study != incoming.study:
        return NodeReply(NodeStatus.OTHER_STUDY)
    number = invitation.site.number
    if number not in incoming.sealed_by_site or not incoming.wants_reply:
        return NodeReply(NodeStatus.DONE, number)
    from pyrofed.study.site.site import Site  # It imports torch, which takes seconds.

    site = Site(
        config["invitation"],
        config.get("model"),
        config["data"],
        rules=config.get("rules"),
        folder=config.get("state"),
        options=_table_options(config),
    )
    try:
        return NodeReply(NodeStatus.DONE, number, site.answer(incoming.sealed_by_site[number]))
    except MessageError:
        return NodeReply(NodeStatus.REFUSED, number)


def _table_options(config: Mapping[str, Any]) -> TableOptions:
    """Flower's settings hold no lists, so an option that may be repeated takes one value."""
    given = {name.replace("-", "_"): value for name, value in config.items()}
    given["skip_rows"] = given.get("skip_row")
    chosen: dict[str, Any] = {
        field.name: (given[field.name],) if field.default == () else given[field.name]
        for field in fields(TableOptions)
        if given.get(field.name) is not None
    }
    return TableOptions(**chosen)
