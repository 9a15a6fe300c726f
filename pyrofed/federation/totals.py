"""The one place where the replies of clients, groups, ranks and a study's sites are added."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pyrofed.io.records import encode, record, sum_trees
from pyrofed.methods.protocol import Request


@record("Total")
class Total:
    #: The sum of the replies, or None if there were none.
    value: Any = None
    #: Of all the clients' encoded messages.
    length: int = 0

    @classmethod
    def of(cls, request: Request, method: Any, messages: Sequence[Any], clients: int) -> Total:
        """One party's reply. A message that is a sum is as long as each client's own would be."""
        each = clients // len(messages)
        return add_up(cls(request.expand(method, m), each * len(encode(m))) for m in messages)


def add_up(totals: Iterable[Total]) -> Total:
    """It holds one at a time beside the sum, so memory does not grow with their number."""
    value = None
    length = 0
    for total in totals:
        value = _added(value, total.value)
        length += total.length
    return Total(value, length)


def _added(one: Any, other: Any) -> Any:
    """What is absent counts as zero, be it a whole reply or an entry of a dict."""
    if one is None or other is None:
        return other if one is None else one
    if type(one) is dict:
        return {key: _added(one.get(key), other.get(key)) for key in one | other}
    return sum_trees([one, other])
