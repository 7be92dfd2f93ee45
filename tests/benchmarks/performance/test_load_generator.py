"""The open-loop load generator and the search for the maximum rate."""

from dataclasses import replace

from latechunk.errors import Overloaded, Unavailable
from latechunk_bench.performance import load_generator
from latechunk_bench.performance.results import LoadPoint


def test_open_loop_measures_latency_from_scheduled_time(monkeypatch):
    """With a fake clock, a three-second delay in sending counts as latency."""

    class FakeClock:
        now = 0

        def perf_counter(self):
            return self.now

        def sleep(self, _):
            self.now = 3

    monkeypatch.setattr(load_generator, "time", FakeClock())
    point = load_generator.run_open_loop("query", lambda _: 5, rate=1, seconds=3)
    assert (point.request_count, point.latency["p50"], point.tokens_per_second) == (3, 2, 5)


def test_find_max_rate_stops_at_first_unsustained_rate():
    def create_point(rate, p99):
        return LoadPoint("query", None, rate, 100, 0, rate, 0, {"p99": p99})

    passing = [create_point(10, 0.02), create_point(20, 0.04)]
    third = create_point(30, 0.04)
    assert load_generator.find_max_rate([third, *passing], 0.05) == 30
    for failing in (
        create_point(30, 0.06),
        replace(third, error_count=1),
        replace(third, requests_per_second=22),
    ):
        assert load_generator.find_max_rate([*passing, failing, create_point(40, 0.01)], 0.05) == 20
    assert load_generator.find_max_rate(passing, 0.01) is None


def test_open_loop_counts_rejections_separately_from_errors():
    def send_request(index):
        if index % 3:
            raise Overloaded("queue is full") if index % 3 == 1 else Unavailable("unreachable")
        return 7

    point = load_generator.run_open_loop("query", send_request, rate=900, seconds=0.01)
    assert (point.request_count, point.rejected_count, point.error_count) == (9, 3, 3)
