"""The example set-up of docs/flower.md on loopback: a SuperLink, its proxy and SuperNodes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec

EXAMPLE = Path(__file__).parents[2] / "docs" / "flower"
NODES = ("node-0", "node-1", "node-2")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.2)


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class Deployment:
    def __init__(self, root):
        self.root, self.processes = root, {}
        self.link_port, self.proxy_port = free_port(), free_port()
        self.authority = root / "certificates" / "ca.crt"
        programs = [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]
        self.environment = {
            **os.environ,
            "PATH": os.pathsep.join(programs),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "PYTHONUNBUFFERED": "1",
        }

    @contextmanager
    def running(self):
        try:
            self._open()
            for name in NODES:
                self.flwr("supernode", "register", self.new_key(name), "study")
            yield self
        finally:
            self.stop(*self.processes)

    def _open(self):
        assert shutil.which("haproxy", path=self.environment["PATH"]), "Install haproxy."
        certificates = self.authority.parent
        script = ["sh", EXAMPLE / "certificates.sh", certificates, "localhost"]
        subprocess.run(script, check=True, capture_output=True)
        self.start(
            "link",
            *f"flower-superlink --host 127.0.0.1 --port {self.link_port}".split(),
            *["--enable-supernode-auth", "--disable-runtime-dependency-installation"],
            *["--database", self.root / "link.db", "--ssl-ca-certfile", self.authority],
            *["--ssl-certfile", certificates / "server.crt"],
            *["--ssl-keyfile", certificates / "server.key"],
        )
        self.start(
            "proxy",
            *["haproxy", "-f", EXAMPLE / "haproxy.cfg"],
            SITES=f"127.0.0.1:{self.proxy_port}",
            SUPERLINK=f"127.0.0.1:{self.link_port}",
            CERTIFICATES=str(certificates),
        )
        (self.root / "user").mkdir()
        (self.root / "user" / "config.toml").write_text(
            f'[superlink]\ndefault = "study"\n[superlink.study]\n'
            f'address = "127.0.0.1:{self.link_port}"\nroot-certificates = "{self.authority}"\n'
        )
        until(lambda: listens(self.link_port) and listens(self.proxy_port), 60)

    def start(self, name, *command, home=None, **variables):
        """In a process group of its own, so that `stop` ends its children too."""
        environment = {**self.environment, "FLWR_HOME": str(self.root / (home or name))}
        with open(self.root / f"{name}.log", "a") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                env=environment | variables,
                cwd=self.root,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self.processes[name]

    def stop(self, *names, how=signal.SIGTERM):
        processes = [self.processes.pop(name) for name in names]
        for process in processes:
            process.send_signal(how)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def flwr(self, *arguments):
        done = subprocess.run(
            ["flwr", *map(str, arguments), "--format", "json"],
            env={**self.environment, "FLWR_HOME": str(self.root / "user")},
            capture_output=True,
            timeout=120,
        )
        answer = json.loads(done.stdout)
        assert answer["success"], answer
        return answer

    def new_key(self, name):
        key = ec.generate_private_key(ec.SECP384R1())
        private = forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        public = forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH
        (self.root / f"{name}.key").write_bytes(key.private_bytes(*private))
        (self.root / f"{name}.pub").write_bytes(key.public_key().public_bytes(*public))
        return self.root / f"{name}.pub"

    def node(self, name, **config):
        settings = " ".join(f'{key}="{value}"' for key, value in config.items())
        return self.start(
            name,
            *f"flower-supernode --superlink 127.0.0.1:{self.proxy_port}".split(),
            *["--port", free_port(), "--root-certificates", self.authority],
            *["--auth-supernode-private-key", self.root / f"{name}.key", "--node-config", settings],
        )

    def site_behind_a_folder(self, trial, number):
        tray = trial.root / f"tray-{number}"
        tray.mkdir()
        command = trial.site_command(number, "--exchange", tray)
        site = self.start(f"site-{number}", sys.executable, "-m", "pyrofed", *command)
        until(lambda: any(tray.glob("*.reply")))
        self.node(NODES[number], exchange=tray)
        return site

    def site_in_the_node(self, trial, number):
        files = dict(zip(("invitation", "model", "data"), trial.files(number), strict=True))
        self.node(
            NODES[number], **files, state=trial.state(number), rules=trial.root / "rules.toml"
        )

    def run(self, trial):
        config = f'study="{trial.study.folder.path}"'
        command = ["flwr", "run", EXAMPLE, "study", "--stream", "-c", config]
        return self.start("run", *command, home="user")
