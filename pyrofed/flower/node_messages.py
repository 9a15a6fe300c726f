"""What a Flower message holds. Only the sealed messages in it are secret or trusted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

MESSAGE_TYPE = "query.pyrofed"


class NodeStatus(StrEnum):
    """All that a node says in the clear, beside its site's number."""

    DONE = "done"
    PENDING = "pending"
    OTHER_STUDY = "other-study"
    REFUSED = "refused"
    BROKEN = "broken"


@dataclass(frozen=True)
class NodeRequest:
    """To a node. One whose site is not yet known gets several messages, and picks its own."""

    study: str
    sealed_by_site: Mapping[int, bytes]
    #: False for messages that close the study.
    wants_reply: bool

    def packed(self) -> RecordDict:
        label = ConfigRecord({"study": self.study, "wants-reply": self.wants_reply})
        return RecordDict({"label": label, "letters": _pack(self.sealed_by_site)})

    @classmethod
    def of(cls, content: RecordDict) -> NodeRequest:
        label = content.config_records["label"]
        return cls(str(label["study"]), _unpack(content), bool(label["wants-reply"]))


@dataclass(frozen=True)
class NodeReply:
    """From a node."""

    delivery: NodeStatus
    #: Its site's number, or 0 if it serves none in this study.
    site: int = 0
    sealed: bytes | None = None

    def packed(self) -> RecordDict:
        label = ConfigRecord({"delivery": self.delivery.value, "site": self.site})
        sealed_by_site = {} if self.sealed is None else {self.site: self.sealed}
        return RecordDict({"label": label, "letters": _pack(sealed_by_site)})

    @classmethod
    def of(cls, content: RecordDict) -> NodeReply:
        try:
            label = content.config_records["label"]
            site = int(str(label["site"]))
            return cls(NodeStatus(str(label["delivery"])), site, _unpack(content).get(site))
        except (KeyError, ValueError):
            return cls(NodeStatus.BROKEN)


def _pack(sealed_by_site: Mapping[int, bytes]) -> ArrayRecord:
    """As arrays, since Flower sends those in chunks, whatever their size."""
    return ArrayRecord(
        {
            str(site): Array("uint8", (len(data),), "bytes", data)
            for site, data in sealed_by_site.items()
        }
    )


def _unpack(content: RecordDict) -> dict[int, bytes]:
    return {int(site): array.data for site, array in content.array_records["letters"].items()}
