"""A message in words, for a person to read before it leaves."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np
from torch import Tensor

from pyrofed.errors import FileError
from pyrofed.io.records import as_stored, tensors_in
from pyrofed.study.protocol.bundles import Part, split
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.masks import MaskedReply, MaskedRequest, Masks
from pyrofed.study.protocol.pair_keys import fingerprint
from pyrofed.study.protocol.payloads import KEY_REQUEST, unpack
from pyrofed.study.protocol.sealed_counts import CensusRequest, CountSeal, SealedCounts
from pyrofed.study.protocol.sealing import Direction, Kind, Message
from pyrofed.study.protocol.terms import fit_names, fit_plan
from pyrofed.study.site.state import SITE_STATE, STATE_FILE

#: A longer tensor is shown by its ends, unless everything is asked for.
SHOWN_NUMBERS = 100
WITHOUT_REQUEST = "unknown without its request. The site's `sent` folder has the two side by side"


def describe_message(
    invitation: Invitation,
    message: bytes,
    request: bytes | None = None,
    everything: bool = False,
    folder: Path | None = None,
) -> str:
    """Every field of a message, from the very bytes that are sent.

    A compressed or masked reply can be read only with the ``request`` that it answers, and a
    masked one only with the key in the site's own ``folder``.
    """
    most = sys.maxsize if everything else SHOWN_NUMBERS
    opened = invitation.seal.decrypt(message, None)
    way = "A reply from" if opened.kind.direction is Direction.REPLY else "A request to"
    lines = [f"{way} {invitation.site.name!r}: serial {opened.serial}, {len(message):,} bytes."]
    if opened.kind is Kind.FAILURE:
        notice = Notice.read(opened.payload)
        content = f"the code {notice.code!r}" + (" and these names" if notice.names else "")
        lines.append(f"It holds only {content}: {notice.words}.")
    elif not opened.payload:
        lines.append("It closes the study." if opened.kind is Kind.CLOSE else "It asks for set-up.")
    elif opened.payload == KEY_REQUEST:
        lines.append("It asks for the site's public key.")
    else:
        lines.append("It holds nothing but the following.")
        asked = _asked(invitation, opened, request)
        requests = {} if asked is None else {part.slot: part for part in split(asked.payload)}
        names = fit_names(invitation.terms)
        is_earlier = opened.serial < invitation.terms.set_up_serial
        for part in split(opened.payload):
            if len(names) > 1 and not is_earlier:
                lines.append(f"== For {', '.join(repr(names[m]) for m in part.models)} ==")
            tree = unpack(part.payload) if part.payload else "the request for the set-up"
            lines += _lines("content", tree, most)
            if not is_earlier:
                lines += _explained(invitation, tree, requests.get(part.slot), folder, most)
        if is_earlier:
            lines.append("It is from before an amendment. Its own invitation would show more.")
    return "\n".join(lines)


def _explained(
    invitation: Invitation, tree: Any, asked: Part | None, folder: Path | None, most: int
) -> Iterable[str]:
    if isinstance(tree, bytes):
        return _lines("unpacked", _unpacked(invitation, tree, asked), most)
    if isinstance(tree, MaskedReply | SealedCounts):
        return _unmasked_lines(invitation, tree, asked, folder, most)
    if isinstance(tree, MaskedRequest | CensusRequest):
        return [_members_line(invitation, tree)]
    return []


def describe_tree(name: str, tree: Any) -> str:
    return "\n".join(_lines(name, tree, SHOWN_NUMBERS))


def _asked(invitation: Invitation, reply: Message, request: bytes | None) -> Message | None:
    """The request, if it is the one that the reply answers."""
    asked = None if not request else invitation.seal.decrypt(request, Direction.REQUEST)
    return asked if asked is not None and asked.digest == reply.link else None


def _members_line(invitation: Invitation, request: MaskedRequest | CensusRequest) -> str:
    members = request.members if isinstance(request, MaskedRequest) else request.keys
    return (
        f"The masks cancel in the total over {len(members)} sites. The keys of all "
        f"{len(request.keys)} have the fingerprint\n"
        + fingerprint(invitation.terms.digest, request.keys)
    )


def _unmasked_lines(
    invitation: Invitation,
    reply: MaskedReply | SealedCounts,
    asked: Part | None,
    folder: Path | None,
    most: int,
) -> list[str]:
    if asked is None:
        return [f"unmasked: {WITHOUT_REQUEST}"]
    if folder is None or not (folder / STATE_FILE).exists():
        return ["unmasked: unknown without the site's key. Name its folder with --state"]
    key = SITE_STATE.read(folder / STATE_FILE).masks.key
    request = unpack(asked.payload)
    site = invitation.terms.place_of(invitation.site)
    subject = invitation.terms.subject(asked.models)
    if request.keys[site - 1] != key.public:
        return [f"unmasked: unknown, since {str(folder)!r} holds another key"]
    if isinstance(reply, SealedCounts):
        counts = CountSeal(key, site, subject, request).own(reply)
        lines = [*_lines("unmasked", counts, most), "Only the sites can read the total."]
        return [*lines, _members_line(invitation, request)]
    own = Masks(key, site, subject, request, asked.payload).uncover(reply)
    lines = [*_lines("unmasked", own.value, most), f"bytes before masking: {own.length:,}"]
    return [*lines, _members_line(invitation, request)]


def _unpacked(invitation: Invitation, message: bytes, asked: Part | None) -> Any:
    if asked is None:
        return WITHOUT_REQUEST
    try:
        method: Any = fit_plan(invitation.terms.models[asked.models[0]]).method
    except FileError:
        return "unknown, since the model file defines the compressor. Use `pyrofed site --review`"
    return unpack(asked.payload).body.expand(method, message)


def _lines(name: str, node: Any, most: int) -> Iterator[str]:
    if isinstance(node, Tensor):
        yield from _tensor_lines(name, node, most)
    elif isinstance(node, bytes):
        shown = node.hex() if len(node) <= most else f"{node[:most].hex()}..."
        yield f"{name}: {len(node):,} packed bytes, {shown}"
    elif stored := as_stored(node):
        yield f"{name}: {stored[0]}"
        for key, part in stored[1].items():
            yield from (f"  {line}" for line in _lines(key, part, most))
    elif parts := _parts(node):
        yield f"{name}:"
        for key, part in parts.items():
            yield from (f"  {line}" for line in _lines(key, part, most))
    else:
        yield f"{name}: {node!r}"


def _tensor_lines(name: str, tensor: Tensor, most: int) -> list[str]:
    head = f"{name}: {str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
    if tensor.numel() > most and (nonzero := int(tensor.count_nonzero())) < tensor.numel():
        head += f", {nonzero:,} not zero"
    values = np.array2string(tensor.cpu().numpy(), 88, precision=5, threshold=most, edgeitems=2)
    return [head, *indent(values, "  ").splitlines()] if "\n" in values else [f"{head} {values}"]


def _parts(node: Any) -> dict[str, Any]:
    """The items of a container of tensors or records. Anything else fits on one line."""
    if isinstance(node, dict):
        return {repr(key): value for key, value in node.items()}
    if isinstance(node, list | tuple) and (tensors_in(node) or any(map(_is_long, node))):
        return {str(index): value for index, value in enumerate(node)}
    return {}


def _is_long(item: Any) -> bool:
    return isinstance(item, bytes) or as_stored(item) is not None
