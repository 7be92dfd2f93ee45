"""A fake clock and fake connections, for unit tests of retries and load balancing."""

import heapq
import itertools
from concurrent.futures import Future
from dataclasses import dataclass

import pytest

from latechunk import protocol
from latechunk.client import load_balancer
from latechunk.client.clock import Clock
from latechunk.client.connection import Credentials
from latechunk.core.requests import ModelInfo


class FakeClock(Clock):
    """Time passes, and timers run, only in `advance_time`."""

    def __init__(self):
        self._now, self._timers, self._counter = 1000.0, [], itertools.count()

    def get_time(self):
        return self._now

    def call_later(self, delay, callback):
        heapq.heappush(self._timers, (self._now + delay, next(self._counter), callback))

    def advance_time(self, seconds):
        end_time = self._now + seconds
        while self._timers and self._timers[0][0] <= end_time:
            self._now, _, callback = heapq.heappop(self._timers)
            callback()
        self._now = end_time


@dataclass
class Attempt:
    address: str
    parameters: dict
    timeout: float
    send_time: float
    future: Future


class FakeConnection:
    def __init__(self, cluster, address, host, credentials):
        self.address, self.host, self.credentials = address, host, credentials
        self.is_closed, self._cluster = False, cluster

    def send_request(self, request, timeout):
        cluster, future, parameters = self._cluster, Future(), dict(request.parameters)
        if parameters.get("task") == "describe":
            outcome = cluster.descriptions.get(self.address, cluster.default_description)
        else:
            now = cluster.clock.get_time()
            cluster.attempts.append(Attempt(self.address, parameters, timeout, now, future))
            outcome = cluster.respond(cluster.attempts[-1])
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        elif outcome is not None:
            future.set_result(outcome)
        return future

    def close(self):
        self.is_closed = True


class FakeCluster:
    """Replicas behind the host name `fleet`. It opens no socket."""

    def __init__(self, clock):
        self.clock, self.dns_records, self.connections, self.attempts = clock, [], {}, []
        self.descriptions, self.default_description = {}, self.encode_description()
        # Returns an attempt's output tensors or exception, or None to leave it in flight.
        self.respond = lambda attempt: None

    @staticmethod
    def encode_description(fingerprint="abc", token_seconds=0.001):
        info = ModelInfo("model", fingerprint, "linear", [8], 128, 512, "int8", "cpu")
        return protocol.encode_description(info, protocol.Capacity(1024, token_seconds, {}, 0))

    def create_balancer(self, dns_records, address="fleet:8001"):
        self.dns_records = dns_records
        balancer = load_balancer.LoadBalancer(
            [address], Credentials({}, None), None, clock=self.clock, connect=self._connect
        )
        balancer.get_description()
        return balancer

    def _connect(self, address, host, credentials):
        self.connections[address] = FakeConnection(self, address, host, credentials)
        return self.connections[address]


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def cluster(clock, monkeypatch):
    fake_cluster = FakeCluster(clock)
    monkeypatch.setattr(load_balancer, "_resolve_host", lambda *_: fake_cluster.dns_records)
    return fake_cluster


@pytest.fixture
def max_jitter(monkeypatch):
    monkeypatch.setattr("random.uniform", max)
