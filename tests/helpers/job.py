"""Three ranks on loopback, started as torchrun would: `python job.py FOLDER`.

Each rank tries every scenario in turn, and leaves a result or the text of an error in FOLDER.
"""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch.distributed
from scale_tools import CASES, loaders, logistic, rows_of

import pyrofed
from pyrofed.methods.bayes_admm.rounds import Round

RANKS, SILENCE = 3, 4
PLAIN, RESUMED = CASES["guarded"], CASES["ivon, some clients"]


def counting(rank, folder):
    def load(k):
        (folder / f"loaded {k} {rank}").touch()
        return rows_of(k)

    return PLAIN.fit(clients=loaders(load=load))


def resumed(rank, folder):
    # Only the leader's path counts, so the ranks need not share a disk.
    RESUMED.fit(rounds=2, checkpoint=folder / f"state {rank}")
    return RESUMED.fit(rounds=4, checkpoint=folder / f"state {rank}")


def bad_data(rank, folder):
    return PLAIN.fit(clients=loaders(load=lambda k: rows_of(k) | {"y": rows_of(k)["y"] + (k == 1)}))


def bad_covariate(rank, folder):
    spoilt = rows_of(1) | {"x": rows_of(1)["x"] * torch.nan}
    return PLAIN.fit(clients=loaders() | {"c1": spoilt})


def missing_file(rank, folder):
    return PLAIN.fit(clients=loaders() | {"c2": (folder / "absent.csv").read_text})


def in_a_round(act, rank, folder):
    """Rank 1 acts in its second round."""
    client_step = Round.client_step

    def acting(request, party, state):
        if rank == 1 and state is not None:
            act()
        return client_step(request, party, state)

    with mock.patch.object(Round, "client_step", acting):
        return PLAIN.fit()


def questions(rank, folder):
    result = PLAIN.fit()
    columns = pyrofed.describe(loaders(), distributed=True)
    loo = result.loo(loaders(), distributed=True)
    answers = {"means": list(columns["mean"]), "elpd": loo.elpd}
    (folder / f"answers {rank}.json").write_text(json.dumps(answers))
    return result


def impatient(act, rank, folder):
    with mock.patch.dict(os.environ, PYROFED_SILENCE_SECONDS=str(SILENCE)):
        return in_a_round(act, rank, folder)


def run_out():
    raise MemoryError("no room")


SCENARIOS = {
    **{name: lambda *_, case=case: case.fit() for name, case in CASES.items()},
    "counting": counting,
    "resumed": resumed,
    "questions": questions,
    "bad data": bad_data,
    "bad covariate": bad_covariate,
    "missing file": missing_file,
    "failed round": partial(in_a_round, run_out),
    "failed callback": lambda *_: PLAIN.fit(callback=lambda _: 1 / 0),
    "bad argument": lambda rank, _: PLAIN.fit(rounds=-1 if rank == 2 else 3),
    "other clients": lambda rank, _: PLAIN.fit(clients=loaders(3 + rank)),
    "other seed": lambda rank, _: PLAIN.fit(seed=rank),
    "alone": lambda rank, _: PLAIN.fit(clients=loaders(1 + rank), distributed=False),
    "nested": lambda *_: PLAIN.fit(
        rounds=1, callback=lambda _: pyrofed.fit(logistic, loaders(1), progress=False, rounds=1)
    ),
    "interrupted": partial(in_a_round, partial(signal.raise_signal, signal.SIGINT)),
    "slow": partial(impatient, cache(partial(time.sleep, 1.5 * SILENCE))),
}
#: A job can have only one of these, as its last. A stopped process closes no connection.
ENDINGS = {
    "killed": partial(in_a_round, partial(os._exit, 9)),
    "vanished": partial(impatient, partial(signal.raise_signal, signal.SIGSTOP)),
}


def work(rank, folder, scenarios):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    warnings.simplefilter("ignore")
    for name, scenario in scenarios.items():
        try:
            scenario(rank, folder).save(folder / f"{name} {rank}.result")
        except Exception as error:
            found = [type(error).__name__, str(error)]
            (folder / f"{name} {rank}.error").write_text(json.dumps(found))


def main(folder):
    torch.set_num_threads(1)
    RESUMED.fit(rounds=1)  # so that the ranks inherit what torch loads on first use
    job(folder, SCENARIOS | {"killed": ENDINGS["killed"]})
    job(folder, {"vanished": ENDINGS["vanished"]})


def job(folder, scenarios):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(RANKS),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "CUDA_VISIBLE_DEVICES": "",
    }
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=work, args=(r, folder, scenarios), daemon=True) for r in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    for rank in (ranks[0], ranks[2]):
        rank.join(timeout=120)
        assert rank.exitcode == 0
    ranks[1].kill()
    del store


if __name__ == "__main__":
    main(Path(sys.argv[1]))
