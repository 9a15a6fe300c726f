"""SFTP and S3 servers on loopback, and a line to them that can be slow or go silent."""

import os
import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress

import paramiko
import pytest


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def eventually(holds, seconds=20):
    end = time.monotonic() + seconds
    while not holds() and time.monotonic() < end:
        time.sleep(0.02)
    return holds()


class Listener:
    def __init__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        in_background(self._accept)

    def _accept(self):
        with suppress(OSError):
            while True:
                connection = self._socket.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_background(self.serve, connection)

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Line(Listener):
    """Passes bytes to a server and back, and counts those that come back."""

    def __init__(self, port):
        self.server_port, self.delay, self.received, self.made, self.open = port, 0, 0, 0, set()
        #: The line swallows everything once this many bytes have come back.
        self.silent_after = float("inf")
        super().__init__()

    def serve(self, client):
        self.made += 1
        self.open.add(client)
        with client, socket.create_connection(("127.0.0.1", self.server_port)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            underway = queue.SimpleQueue()
            in_background(self._take_answers, server, underway)
            in_background(self._deliver, client, underway)
            with suppress(OSError):
                while data := client.recv(2**16):
                    if self.received < self.silent_after:
                        server.sendall(data)
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
        self.open.discard(client)

    def _take_answers(self, server, underway):
        with suppress(OSError):
            while data := server.recv(2**16):
                underway.put((time.monotonic() + self.delay, data))
        underway.put((0, b""))

    def _deliver(self, client, underway):
        with suppress(OSError):
            while (next_up := underway.get())[1]:
                time.sleep(max(0, next_up[0] - time.monotonic()))
                if self.received < self.silent_after:
                    self.received += len(next_up[1])
                    client.sendall(next_up[1])
            client.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for client in list(self.open):
            client.shutdown(socket.SHUT_RDWR)


class SFTPServer(Listener):
    """paramiko's, so that the client meets another implementation. It has no posix-rename."""

    def __init__(self, root, user_key):
        self.root, self.user_key, self.key = root, user_key, paramiko.ECDSAKey.generate()
        self.password, self.is_full, self.logins = None, False, 0
        super().__init__()

    def serve(self, connection):
        transport = paramiko.Transport(connection)
        transport.add_server_key(self.key)
        transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
        with suppress(EOFError, OSError, paramiko.SSHException):
            transport.start_server(server=Door(self))


class Door(paramiko.ServerInterface):
    def __init__(self, server):
        self.server = server
        server.logins += 1

    def get_allowed_auths(self, username):
        return "publickey,password"

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if key == self.server.user_key else paramiko.AUTH_FAILED

    def check_auth_password(self, username, given):
        return paramiko.AUTH_SUCCESSFUL if given == self.server.password else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


def with_codes(method):
    def answering(self, path, *arguments):
        try:
            return method(self, self.server.root / path.lstrip("/"), *arguments) or paramiko.SFTP_OK
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)

    return answering


class Files(paramiko.SFTPServerInterface):
    def __init__(self, door):
        self.server = door.server

    @with_codes
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(path.stat())

    @with_codes
    def open(self, path, flags, attributes):
        mode = "wb" if flags & os.O_WRONLY else "rb"
        return Handle(self.server, os.fdopen(os.open(path, flags, 0o666), mode))

    @with_codes
    def remove(self, path):
        path.unlink()

    @with_codes
    def mkdir(self, path, attributes):
        path.mkdir()

    @with_codes
    def rename(self, path, new):
        if (target := self.server.root / new.lstrip("/")).exists():
            return paramiko.SFTP_FAILURE
        path.rename(target)


class Handle(paramiko.SFTPHandle):
    def __init__(self, server, file):
        super().__init__()
        self.server, self.readfile, self.writefile = server, file, file

    def stat(self):
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))

    def write(self, offset, data):
        return paramiko.SFTP_FAILURE if self.server.is_full else super().write(offset, data)


@contextmanager
def sftp_server(folder):
    """With a home whose key it admits, and which knows the server."""
    (folder / "home/.ssh").mkdir(parents=True)
    (folder / "served/trial").mkdir(parents=True)
    key = paramiko.ECDSAKey.generate()
    key.write_private_key_file(folder / "home/.ssh/id_ecdsa")
    server = SFTPServer(folder / "served", key)
    server.line = Line(server.port)
    server.address = f"sftp://site@127.0.0.1:{server.line.port}/trial"
    server.known_hosts = folder / "home/.ssh/known_hosts"
    server.known_hosts.write_text(
        f"[127.0.0.1]:{server.line.port} {server.key.get_name()} {server.key.get_base64()}\n"
    )
    server.environment = {"HOME": str(folder / "home"), "SSH_AUTH_SOCK": ""}
    with _serving(server):
        yield server


class S3Server:
    """moto's, with the refusals that it lacks."""

    address = "s3://studies/trial"

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *_):
                pass

        self._moto = DomainDispatcherApplication(create_backend_app)
        self._http = make_server("127.0.0.1", 0, self._answer, True, request_handler=Quiet)
        in_background(self._http.serve_forever, 0.01)
        self.line = Line(self._http.port)
        self.may_list, self.may_read, self.expired_token = True, True, None
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.line.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_SESSION_TOKEN": "first",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _answer(self, environment, start):
        from werkzeug import Request, Response

        request = Request(environment)
        if request.headers.get("X-Amz-Security-Token") == self.expired_token:
            status, code = 400, "ExpiredToken"
        else:
            answer = Response.from_app(self._moto, environment, buffered=True)
            is_hidden = answer.status_code == 404 and not self.may_list
            if not is_hidden and (self.may_read or request.method == "PUT"):
                return answer(environment, start)
            status, code = 403, "AccessDenied"
        return Response(f"<Error><Code>{code}</Code></Error>", status)(environment, start)

    def close(self):
        self._http.shutdown()
        self._http.server_close()


@contextmanager
def s3_server():
    import boto3
    from moto.s3.models import s3_backends

    server = S3Server()
    with _serving(server):
        s3_backends.reset()
        boto3.Session().client("s3").create_bucket(Bucket="studies")
        yield server


@contextmanager
def _serving(server):
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            yield
    finally:
        server.line.close()
        server.close()
