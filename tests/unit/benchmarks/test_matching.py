import pytest

from benchmarks import matching


def test_matched_training_uses_its_whole_time_budget(monkeypatch):
    """The mock timer reports 2 s per run plus 0.1 s per step."""
    monkeypatch.setattr(matching, "timed", lambda run: (run(), 2 + run() / 10))
    steps, seconds, _ = matching.within(60, lambda steps, check_every: steps)
    assert (steps, seconds) == pytest.approx((580, 60), rel=0.01)
