"""`LoadBalancer` with a fake clock and fake connections."""

import pytest

from latechunk import LatechunkError, Tls, Unavailable
from latechunk.client.load_balancer import RESOLVE_INTERVAL_SECONDS


def fail_attempt(balancer):
    replica = balancer.acquire_replica(1)
    balancer.release_replica(replica, 1, failed=True)
    return replica


def trigger_resolution(balancer, clock):
    clock.advance_time(RESOLVE_INTERVAL_SECONDS + 0.01)
    balancer.release_replica(balancer.acquire_replica(1), 1, failed=False)
    clock.advance_time(0)


def test_balancer_selects_least_loaded_replica(cluster):
    balancer = cluster.create_balancer(["a", "b"])
    loaded = balancer.acquire_replica(100)
    assert loaded not in [balancer.acquire_replica(30) for _ in range(4)]
    assert balancer.acquire_replica(50) is loaded
    balancer.release_replica(loaded, 100, failed=False)
    assert balancer.acquire_replica(1) is loaded


@pytest.mark.parametrize(("select_jitter", "factor"), [(min, 0.5), (max, 1)])
def test_backoff_doubles_up_to_limit_within_jitter_bounds(
    cluster, clock, monkeypatch, select_jitter, factor
):
    monkeypatch.setattr("random.uniform", select_jitter)
    balancer = cluster.create_balancer(["a"])
    for expected in (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2):
        fail_attempt(balancer)
        assert balancer.get_remaining_backoff() == pytest.approx(expected * factor)
        clock.advance_time(expected)


@pytest.mark.usefixtures("max_jitter")
def test_failures_during_backoff_do_not_extend_it(cluster, clock):
    balancer = cluster.create_balancer(["a"])
    fail_attempt(balancer)
    clock.advance_time(0.02)
    fail_attempt(balancer)
    assert balancer.get_remaining_backoff() == pytest.approx(0.03)


@pytest.mark.usefixtures("max_jitter")
def test_success_resets_backoff(cluster, clock):
    balancer = cluster.create_balancer(["a"])
    for _ in range(3):
        clock.advance_time(1)
        fail_attempt(balancer)
    balancer.release_replica(balancer.acquire_replica(1), 1, failed=False)
    assert balancer.get_remaining_backoff() == 0
    fail_attempt(balancer)
    assert balancer.get_remaining_backoff() == pytest.approx(0.05)


def test_balancer_avoids_replica_until_backoff_ends(cluster, clock):
    balancer = cluster.create_balancer(["a", "b"])
    failed = fail_attempt(balancer)
    assert balancer.get_remaining_backoff() == 0
    assert failed not in [balancer.acquire_replica(100) for _ in range(3)]
    clock.advance_time(0.05)
    assert balancer.acquire_replica(1) is failed


def test_resolution_runs_in_background_after_interval(cluster, clock):
    balancer = cluster.create_balancer(["a"])
    cluster.dns_records = ["a", "b"]
    clock.advance_time(RESOLVE_INTERVAL_SECONDS - 0.01)
    original = balancer.acquire_replica(1)
    clock.advance_time(0.02)
    assert len(balancer) == 1
    assert balancer.acquire_replica(1) is original
    assert len(balancer) == 1
    clock.advance_time(0)
    assert len(balancer) == 2
    assert cluster.connections["a"] is original.connection
    assert balancer.acquire_replica(1).connection.address == "b"


def test_removed_replica_drains_before_it_is_closed(cluster, clock):
    balancer = cluster.create_balancer(["a"])
    removed = balancer.acquire_replica(1)
    cluster.dns_records = ["b"]
    trigger_resolution(balancer, clock)
    assert balancer.acquire_replica(100).connection.address == "b"
    assert (len(balancer), removed.connection.is_closed) == (1, False)
    balancer.release_replica(removed, 1, failed=False)
    trigger_resolution(balancer, clock)
    assert removed.connection.is_closed


def test_failed_lookup_keeps_replicas(cluster, clock):
    balancer = cluster.create_balancer(["a"])
    cluster.dns_records = []
    trigger_resolution(balancer, clock)
    assert (len(balancer), cluster.connections["a"].is_closed) == (1, False)


def test_close_includes_draining_replicas(cluster, clock):
    balancer = cluster.create_balancer(["a"])
    balancer.acquire_replica(1)
    cluster.dns_records = ["b"]
    trigger_resolution(balancer, clock)
    balancer.close()
    assert [connection.is_closed for connection in cluster.connections.values()] == [True, True]
    with pytest.raises(LatechunkError, match="Client is closed"):
        balancer.acquire_replica(1)


def test_description_is_that_of_slowest_available_replica(cluster):
    cluster.descriptions = {
        "a": Unavailable("down"),
        "c": cluster.encode_description(token_seconds=0.5),
    }
    balancer = cluster.create_balancer(["a", "b", "c", "d"])
    assert balancer.get_description().capacity.token_seconds == 0.5


@pytest.mark.parametrize(
    ("dns_records", "message"), [([], "DNS returned no address for fleet"), (["a"], "a is down")]
)
def test_description_fails_without_available_replica(cluster, dns_records, message):
    cluster.descriptions["a"] = Unavailable("a is down")
    with pytest.raises(Unavailable, match=message):
        cluster.create_balancer(dns_records)


def test_description_rejects_different_fingerprints(cluster):
    cluster.descriptions["b"] = cluster.encode_description(fingerprint="xyz")
    with pytest.raises(LatechunkError, match=r"a serves model \(abc\); b serves model \(xyz\)"):
        cluster.create_balancer(["a", "b"])


def test_grpcs_address_enables_tls_for_host_name(cluster):
    cluster.create_balancer(["a"], "grpcs://fleet:8001")
    connection = cluster.connections["a"]
    assert (connection.host, connection.credentials.tls) == ("fleet", Tls())
