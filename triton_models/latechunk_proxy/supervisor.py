"""Start the engine process, and restart it with exponential backoff when it fails."""

import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn, Protocol

from .channel import (
    ENGINE_COMMAND_VARIABLE,
    FATAL_PREFIX,
    LOG_PREFIX,
    PROTOCOL_VERSION,
    RESTARTING_PREFIX,
    Channel,
    ChannelClosedError,
    Header,
    ProtocolError,
    Tensors,
)

HEARTBEAT_TIMEOUT_SECONDS = 60
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
STABLE_UPTIME_SECONDS = 600.0
"""An engine that has been ready for this long resets the backoff and the restart count."""

_DEFAULT_ENGINE_COMMAND = "latechunk engine"
_EXIT_TIMEOUT_SECONDS = 5

_logger = logging.getLogger("latechunk_proxy")


class EngineError(Exception):
    """The engine process failed to start, exited, hung or reported a failure."""


class EngineListener(Protocol):
    """Called by one thread at a time. It must not send to the engine, which could deadlock."""

    def handle_ready(self, channel: Channel, header: Header, is_restart: bool) -> None: ...

    def handle_message(self, header: Header, tensors: Tensors) -> None: ...

    def handle_unavailable(self, reason: str) -> None: ...


class EngineProcess:
    """One run of the engine command."""

    def __init__(self) -> None:
        command = os.environ.get(ENGINE_COMMAND_VARIABLE) or _DEFAULT_ENGINE_COMMAND
        proxy_socket, engine_socket = socket.socketpair()
        self.channel = Channel(proxy_socket)
        with engine_socket:
            try:
                self._process = subprocess.Popen(
                    [*shlex.split(command), f"--socket-fd={engine_socket.fileno()}"],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[engine_socket.fileno()],
                )
            except (OSError, ValueError) as error:
                self.channel.close()
                raise EngineError(
                    f"cannot run the engine command {command!r}: {error}. Put latechunk on "
                    f"Triton's PATH, or set {ENGINE_COMMAND_VARIABLE}"
                ) from error

    def receive(self) -> tuple[Header, Tensors]:
        """Return the next message, or end the process and raise `EngineError`."""
        try:
            header, tensors = self.channel.receive()
        except ChannelClosedError:
            raise EngineError(f"the engine {self.stop(_EXIT_TIMEOUT_SECONDS)}") from None
        except TimeoutError:
            self.stop(0)
            raise EngineError(
                f"the engine sent no heartbeat for {HEARTBEAT_TIMEOUT_SECONDS} seconds"
            ) from None
        except ProtocolError as error:
            self.stop(0)
            raise EngineError(f"the channel to the engine failed: {error}") from None
        if header["type"] == "failure":
            self.stop(0)
            raise EngineError(header["reason"])
        return header, tensors

    def stop(self, timeout: float) -> str:
        """Close the channel, kill the process after `timeout` seconds, and describe its exit."""
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self._process.kill()
        if (status := self._process.wait()) < 0:
            return f"was terminated by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


class EngineSupervisor:
    """Keeps one engine running, and passes its messages to `listener` on a thread of its own.

    The constructor returns when the first engine is ready. If that one fails to load, it raises
    `EngineError` without a retry, since the cause is usually the bundle or the configuration.
    """

    def __init__(self, load_arguments: Header, listener: EngineListener) -> None:
        self._load_message = {"type": "load", "version": PROTOCOL_VERSION, **load_arguments}
        self._listener = listener
        self._closed = threading.Event()
        self._restart_count = 0
        self._start_engine(is_restart=False)
        self._thread = threading.Thread(target=self._supervise, name="latechunk-supervisor")
        self._thread.start()

    def close(self) -> None:
        """End the engine, also during a load or a backoff."""
        self._closed.set()
        self._engine.channel.shut_down()
        self._thread.join()

    def _start_engine(self, is_restart: bool) -> None:
        self._engine = engine = EngineProcess()
        if self._closed.is_set():  # `close` may have shut down only the previous channel
            engine.channel.shut_down()
        engine.channel.send(self._load_message)
        header, _ = self._receive_message()  # no timeout: a large model loads for minutes
        engine.channel.set_receive_timeout(HEARTBEAT_TIMEOUT_SECONDS)
        self._max_restarts: int = header["max_restarts"]
        self._listener.handle_ready(engine.channel, header, is_restart)

    def _receive_message(self) -> tuple[Header, Tensors]:
        """Return the engine's next message, and keep its `state` for the next engine."""
        header, tensors = self._engine.receive()
        if "state" in header:
            self._load_message["state"] = header["state"]
        return header, tensors

    def _supervise(self) -> None:
        is_restart = False
        while True:
            try:
                if is_restart:
                    self._start_engine(is_restart)
                    write_log("the engine is ready again")
                self._relay_messages()
            except Exception as error:  # if this thread ended, every pending request would hang
                self._engine.stop(0)
                reason = str(error) if isinstance(error, EngineError) else repr(error)
                if not (is_restart := self._wait_before_restart(reason)):
                    return

    def _relay_messages(self) -> NoReturn:
        ready_at = time.monotonic()
        try:
            while True:
                self._listener.handle_message(*self._receive_message())
        finally:
            if time.monotonic() - ready_at >= STABLE_UPTIME_SECONDS:
                self._restart_count = 0

    def _wait_before_restart(self, reason: str) -> bool:
        """Fail the pending requests, wait for the backoff, and return whether to restart."""
        if self._closed.is_set():
            return False
        if self._restart_count >= self._max_restarts:
            message = f"{reason}; no restart remains of max_restarts={self._max_restarts}"
            write_log(message, FATAL_PREFIX)
            self._listener.handle_unavailable(message)
            return False
        backoff = compute_backoff(self._restart_count)
        self._restart_count += 1
        write_log(
            f"{reason}; restart {self._restart_count} of {self._max_restarts} in {backoff:g} s"
        )
        self._listener.handle_unavailable(f"{RESTARTING_PREFIX} {reason}")
        return not self._closed.wait(backoff)


def compute_backoff(restart_count: int) -> float:
    """Return the seconds to wait after `restart_count` consecutive restarts."""
    exponent = min(restart_count, sys.float_info.max_exp - 1)  # a larger power overflows a float
    return min(INITIAL_BACKOFF_SECONDS * 2.0**exponent, MAX_BACKOFF_SECONDS)


def configure_log(model: str) -> None:
    """Log to stderr. Triton's logger is asynchronous, and loses the line if Triton exits."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(f"%(prefix)s%(message)s (model {model.replace('%', '%%')})")
    )
    _logger.handlers, _logger.propagate = [handler], False


def write_log(message: str, prefix: str = LOG_PREFIX) -> None:
    _logger.warning(" ".join(message.splitlines()), extra={"prefix": prefix})
