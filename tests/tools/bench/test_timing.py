import itertools
from types import SimpleNamespace

from tensorkiln.tools.bench import timing


def test_callables_take_turns_and_an_outlier_does_not_count(monkeypatch):
    now, order = [0.0], []
    clock = SimpleNamespace(perf_counter=lambda: now[0], process_time=float, thread_time=float)
    monkeypatch.setattr(timing, "time", clock)

    def taking(name, durations):
        def call():
            order.append(name)
            now[0] += next(durations)

        return call

    callables = {
        "steady": taking("steady", itertools.repeat(2.0)),
        "erratic": taking("erratic", itertools.chain([50.0, 1.0, 90.0], itertools.repeat(1.0))),
    }
    assert timing.time_interleaved(callables, seconds=0) == {"steady": 2, "erratic": 1}
    assert order == ["steady", "erratic"] * 6
