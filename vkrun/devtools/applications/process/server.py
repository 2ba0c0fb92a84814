"""Running an application, and serving the layer in each of its processes until all have ended."""

import contextlib
import os
import resource
import select
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkrun.base.errors import InputError
from vkrun.devtools.applications.process import environment
from vkrun.devtools.applications.process.channel import LayerChannel, Peer

if sys.platform == "linux":
    from vkrun.devtools.applications.process.child import ApplicationProcess, is_descendant

assert sys.platform == "linux"

_TICK_SECONDS = 0.05
_MAX_SOCKET_PATH = 107
_CREDENTIALS = struct.Struct("iII")  # The process, the user and the group.


class ApplicationEnd(NamedTuple):
    """How an application has ended."""

    status: int  # As a shell reports it.
    has_timed_out: bool


class LayerServer:
    """Listens in a folder that only this user can enter, and only to vkrun's own descendants."""

    def __init__(self, command: Sequence[str], timeout: float | None) -> None:
        """Start the application. It is ended if its device makes no progress for `timeout`."""
        environment.require_library()
        self._timeout, self._has_timed_out = timeout, False
        self._peers: dict[int, tuple[socket.socket, Peer, int]] = {}  # With the process's id.
        self._poll = select.poll()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(_private_folder())
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(path := os.path.join(folder, "socket"))
            self._listener.listen(socket.SOMAXCONN)
            variables = environment.with_layer(os.environ, folder, path)
            self._process = ApplicationProcess(command, variables)
            stack.callback(self._process.close)
            self._cleanup = stack.pop_all()
        # Each mapped block holds a file. The application has kept the limit that it was given.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def serve(
        self, new_peer: Callable[[LayerChannel, int], Peer], on_tick: Callable[[], None]
    ) -> ApplicationEnd:
        """Return once the application has ended, and every device of its children has closed.

        `new_peer` is called with each device's channel and the id of its process.
        """
        process, next_tick = self._process, 0.0
        for file in self._listener.fileno(), process.wakeup:
            self._poll.register(file, select.POLLIN)
        while process.status is None or (self._peers and not process.is_abandoned):
            for file, _ in self._poll.poll(1000 * _TICK_SECONDS if self._peers else None):
                if file == process.wakeup:
                    os.read(file, 4096)
                elif file in self._peers:
                    self._read(file)
                else:
                    self._accept(new_peer)
            if time.monotonic() >= next_tick:
                self._tick()
                on_tick()
                next_tick = time.monotonic() + _TICK_SECONDS
        for file in list(self._peers):
            self._drop(file, None)
        return ApplicationEnd(process.status, self._has_timed_out)

    def close(self) -> None:
        """Stop listening. A process that still runs goes on, and its layer passes all through."""
        for connection, _, _ in self._peers.values():
            connection.close()
        self._cleanup.close()

    def _accept(self, new_peer: Callable[[LayerChannel, int], Peer]) -> None:
        connection, _ = self._listener.accept()
        process, user, _ = _CREDENTIALS.unpack(
            connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        if user != os.geteuid() or not is_descendant(process):
            connection.close()
            return
        peer = new_peer(LayerChannel(connection), process)
        self._peers[connection.fileno()] = connection, peer, process
        self._poll.register(connection, select.POLLIN)

    def _read(self, file: int) -> None:
        connection, peer, _ = self._peers[file]
        try:
            if data := connection.recv(1 << 18):
                return peer.receive(data)
        except ConnectionError:
            pass  # The process has died.
        except Exception as error:  # The application goes on, and the layer passes all through.
            return self._drop(file, error)
        return self._drop(file, None)

    def _tick(self) -> None:
        for _, peer, process in self._peers.values():
            if peer.tick() > (self._timeout or float("inf")) and is_descendant(process):
                self._has_timed_out = True
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
                self._process.send(signal.SIGKILL)

    def _drop(self, file: int, error: Exception | None) -> None:
        connection, peer, _ = self._peers.pop(file)
        self._poll.unregister(file)
        connection.close()
        peer.finish(error)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a new folder whose path suits a socket, and a list of paths with colons between."""
    for parent in tempfile.gettempdir(), "/tmp":
        room = _MAX_SOCKET_PATH - len("/vkrun-12345678/socket")
        if len(os.fsencode(parent)) <= room and ":" not in parent:
            with contextlib.suppress(OSError):
                return tempfile.TemporaryDirectory(prefix="vkrun-", dir=parent)
    raise InputError("there is no folder for the layer's socket: set TMPDIR to a short path")
