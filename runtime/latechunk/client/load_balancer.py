"""DNS discovery of replicas, least-outstanding-load balancing and per-replica backoff."""

import random
import re
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from latechunk import protocol
from latechunk.client.clock import SYSTEM_CLOCK, Clock
from latechunk.client.connection import Connection, Credentials, Tls, TritonRequest
from latechunk.errors import LatechunkError, Unavailable

RESOLVE_INTERVAL_SECONDS = 5.0

_DESCRIBE_SECONDS = 10.0
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
_ADDRESS_PATTERN = re.compile(r"(?:(grpcs?)://)?(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})")


@dataclass(eq=False)
class Replica:
    connection: Connection
    outstanding_characters: int = 0
    """The total size of its in-flight requests."""
    backoff_seconds: float = 0
    backoff_until: float = 0


class LoadBalancer:
    """Tracks the replicas behind a list of addresses, and selects one for each attempt.

    Args:
        addresses: `HOST:PORT` strings. Each IP address of a host is a replica.
        credentials: Used for every connection.
        timeout: The request timeout in seconds, which also bounds a `describe` request.
        model: The name of the model that `describe` requests address.
        clock: Times backoff, and runs DNS re-resolution in the background.
        connect: Creates a connection from an address, its host name and credentials.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        timeout: float | None,
        *,
        model: str = protocol.MODEL_NAME,
        clock: Clock = SYSTEM_CLOCK,
        connect: Callable[[str, str, Credentials], Connection] = Connection,
    ) -> None:
        if not addresses:
            raise LatechunkError("address=[] must contain at least one address")
        self._clock, self._connect = clock, connect
        self._describe_request = TritonRequest(model, {}, {"task": "describe"})
        self._endpoints = [_parse_address(address, credentials) for address in addresses]
        self._describe_timeout = min(timeout or _DESCRIBE_SECONDS, _DESCRIBE_SECONDS)
        self._replicas_by_endpoint: list[dict[str, Replica]] = [{} for _ in addresses]
        self._draining_replicas: list[Replica] = []
        self._resolved_at = 0.0
        self._description: protocol.ServerDescription | None = None
        self._lock, self._resolve_lock = threading.Lock(), threading.Lock()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._list_replicas())

    def get_description(self) -> protocol.ServerDescription:
        """Return the first description fetched. Its fingerprint pins every later request."""
        self._description = self._description or self.fetch_description()
        return self._description

    def fetch_description(self) -> protocol.ServerDescription:
        """Query every replica, and return the slowest one's description.

        There are no retries, so that a wrong address fails immediately.
        """
        if self._is_closed:
            raise LatechunkError("this Client is closed")
        self._refresh_replicas()
        connections = [replica.connection for replica in self._list_replicas()]
        futures = {
            connection.address: connection.send_request(
                self._describe_request, self._describe_timeout
            )
            for connection in connections
        }
        descriptions = {}
        for address, future in futures.items():
            with suppress(Unavailable):
                descriptions[address] = protocol.decode_description(future.result())
        if not descriptions:
            hosts = ", ".join(host for host, _, _ in self._endpoints)
            errors = (future.exception() for future in futures.values())
            raise next(errors, None) or Unavailable(f"DNS returned no address for {hosts}")
        if len({description.info.fingerprint for description in descriptions.values()}) > 1:
            models = (
                f"{address} serves {description.info.name} ({description.info.fingerprint[:8]})"
                for address, description in descriptions.items()
            )
            raise LatechunkError(
                f"the replicas are in different vector spaces: {'; '.join(models)}"
            )
        return max(
            descriptions.values(), key=lambda description: description.capacity.token_seconds
        )

    def acquire_replica(self, character_count: int) -> Replica:
        """Select the least loaded replica, and add `character_count` to its load.

        If all replicas are in backoff, select the one whose backoff ends first.
        """
        now = self._clock.get_time()
        with self._lock:
            if self._is_closed:
                raise LatechunkError("this Client is closed")
            if now > self._resolved_at + RESOLVE_INTERVAL_SECONDS:
                self._resolved_at = now
                self._clock.call_later(0, self._refresh_replicas)
            replica = min(
                self._list_replicas(),
                key=lambda replica: (
                    max(replica.backoff_until, now),
                    replica.outstanding_characters,
                    random.random(),
                ),
            )
            replica.outstanding_characters += character_count
        return replica

    def release_replica(self, replica: Replica, character_count: int, *, failed: bool) -> None:
        """Subtract `character_count` from the load of `replica`.

        If the attempt `failed`, apply exponential backoff with jitter. Otherwise reset the backoff.
        """
        now = self._clock.get_time()
        with self._lock:
            replica.outstanding_characters -= character_count
            if not failed:
                replica.backoff_seconds = replica.backoff_until = 0
            elif now >= replica.backoff_until:
                backoff_seconds = max(2 * replica.backoff_seconds, _INITIAL_BACKOFF_SECONDS)
                replica.backoff_seconds = min(backoff_seconds, _MAX_BACKOFF_SECONDS)
                replica.backoff_until = now + replica.backoff_seconds * random.uniform(0.5, 1)

    def get_remaining_backoff(self) -> float:
        """Return the seconds until any replica is out of backoff."""
        backoff_until = min(replica.backoff_until for replica in self._list_replicas())
        return max(backoff_until - self._clock.get_time(), 0)

    def close(self) -> None:
        """Close all connections, including those of draining replicas."""
        with self._lock:
            self._is_closed = True
            replicas = [*self._list_replicas(), *self._draining_replicas]
        for replica in replicas:
            replica.connection.close()

    def _list_replicas(self) -> list[Replica]:
        return [replica for replicas in self._replicas_by_endpoint for replica in replicas.values()]

    def _refresh_replicas(self) -> None:
        """Resolve every host. A failed lookup keeps its replicas, and a removed replica drains."""
        with self._resolve_lock:
            for index, (host, port, credentials) in enumerate(self._endpoints):
                addresses = _resolve_host(host, port)
                with self._lock:
                    if self._is_closed:
                        return
                    previous = self._replicas_by_endpoint[index]
                    current = {
                        address: previous.get(address)
                        or Replica(self._connect(address, host, credentials))
                        for address in addresses
                    }
                    if current:
                        removed = previous.keys() - current.keys()
                        self._draining_replicas += [previous[address] for address in removed]
                        self._replicas_by_endpoint[index] = current
            self._resolved_at = self._clock.get_time()
            for replica in self._draining_replicas.copy():
                if not replica.outstanding_characters:
                    self._draining_replicas.remove(replica)
                    replica.connection.close()


def _parse_address(address: str, credentials: Credentials) -> tuple[str, int, Credentials]:
    if not (match := _ADDRESS_PATTERN.fullmatch(str(address))) or int(match[4]) > 65_535:
        raise LatechunkError(f"address={address!r} is not HOST:PORT or grpcs://HOST:PORT")
    if match[1] == "grpcs":
        credentials = replace(credentials, tls=credentials.tls or Tls())
    return match[2] or match[3], int(match[4]), credentials


def _resolve_host(host: str, port: int) -> list[str]:
    """Return the addresses of `host`, preferring IPv4 so that a dual-stack server counts once."""
    try:
        ips = {entry[4][0] for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return []
    ipv4_addresses = [f"{ip}:{port}" for ip in map(str, ips) if ":" not in ip]
    return ipv4_addresses or [f"[{ip}]:{port}" for ip in ips]
