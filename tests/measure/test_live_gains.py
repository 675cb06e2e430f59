import numpy as np
import pytest

from benchmarks import canary
from clawloop.config.serve import ServeConfig
from clawloop.measure.live_gains import LiveGain, Tally, running_interval
from clawloop.serve.assigning import canary_verdict


def thumbs(n, up):
    return Tally(n, up, up)


def test_a_few_rewards_that_agree_prove_nothing():
    assert running_interval([(thumbs(3, 3), thumbs(3, 0))]).low < 0
    assert running_interval([(thumbs(1, 0), thumbs(500, 500))]).high > 0
    assert running_interval([(thumbs(12, 12), thumbs(12, 0))]).low > 0


def test_a_trend_is_no_gain_when_the_shares_change():
    early, late = (thumbs(500, 250), thumbs(500, 250)), (thumbs(900, 810), thumbs(100, 90))
    mean, low, high = running_interval([early, late])
    assert mean == pytest.approx(0)
    assert -0.1 < low < 0 < high < 0.1


@pytest.mark.parametrize(("share", "rate", "change"), [(0.1, 0.95, 0), (0.5, 0.5, 0.2)])
def test_the_interval_holds_at_every_reading(share, rate, change):
    assert canary.misses(200, share, rate, change)[1] <= 0.05


def test_a_worse_canary_is_caught_and_an_equal_one_is_kept():
    assert canary.trials(100, 0.1, 0.7, -0.2).rolled_back.mean() >= 0.95
    assert canary.trials(100, 0.1, 0.7, 0).rolled_back.mean() <= 0.05


@pytest.mark.parametrize("change", [-0.3, 0, 0.3])
def test_the_simulation_ends_trials_as_the_server_does(change):
    config = ServeConfig(canary=0.5, canary_conversations=60)
    read = canary.readings(np.random.default_rng(0), 5, 200, 0.5, 0.5, change)
    for run, ended in zip(zip(*read, strict=True), zip(*canary.endings(read, 60), strict=True), strict=True):
        gains = (LiveGain(n, others, 0, low, high) for n, others, low, high in zip(*run, strict=True))
        verdict, n = next((found, gain.n) for gain in gains if (found := canary_verdict(gain, config)))
        assert (verdict == "worse", n) == ended
