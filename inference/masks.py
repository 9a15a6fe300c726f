"""What masks add to a round: CPU seconds at a site and at the coordinator, and a reply's bytes."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from inference.output import markdown
from pyrofed.federation.clients import Envelope
from pyrofed.federation.totals import Total, add_up
from pyrofed.study.protocol.masks import MaskedRequest, Masks, add_masked
from pyrofed.study.protocol.pair_keys import PrivateKey
from pyrofed.study.protocol.payloads import pack, unpack
from pyrofed.study.protocol.sealing import Kind, Message, Seal

SEAL = Seal("0" * 32, 1, bytes(32))
#: Name → the sites, and the shapes and the type of a reply's tensors.
CASES: dict[str, tuple[int, list[tuple[int, ...]], torch.dtype]] = {
    "100 shared values": (20, [(), (100,), (100, 100), (400,)], torch.float64),
    "The same, in an early round": (20, [(), (400,), *[(100,), (100, 100)] * 2], torch.float64),
    "The correction": (20, [(8000,), (2,)], torch.float64),
    "A million weights": (5, [(5,), (10**6,), (10**6,)], torch.float32),
}


def seconds(work: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return statistics.median(once() for _ in range(5))


def sealed(tree: Any) -> bytes:
    return SEAL.encrypt(Message(Kind.ANSWER, 1, "00" * 32, pack(tree)))


def opened(message: bytes) -> Any:
    return unpack(SEAL.decrypt(message, None).payload)


def measure(sites: int, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> dict[str, float]:
    reply = Total([torch.randn(shape, dtype=dtype) for shape in shapes])
    keys = [PrivateKey() for _ in range(sites)]
    members: dict[int, int | None] = dict.fromkeys(range(1, sites + 1))
    envelope: Any = Envelope(1, None, (), None)  # type: ignore[arg-type]
    request = MaskedRequest(1, tuple(key.public for key in keys), members, {}, (), envelope)
    masks = [Masks(key, site, "", request, pack(request)) for site, key in enumerate(keys, 1)]
    masked = [sealed(own.cover(reply, "")) for own in masks]
    plain = sealed(reply.value)
    site = seconds(lambda: sealed(masks[0].cover(reply, ""))) - seconds(lambda: sealed(reply.value))
    coordinator = seconds(lambda: add_masked(list(map(opened, masked)))) - seconds(
        lambda: add_up(Total(opened(plain)) for _ in range(sites))
    )
    return {
        "sites": sites,
        "a site (s)": site,
        "the coordinator (s)": coordinator,
        "a round (s)": site + coordinator,
        "reply (MB)": len(masked[0]) / 1e6,
        "unmasked (MB)": len(plain) / 1e6,
    }


def main() -> None:
    torch.manual_seed(0)
    print(markdown(pd.DataFrame([{"": name, **measure(*case)} for name, case in CASES.items()])))


if __name__ == "__main__":
    main()
