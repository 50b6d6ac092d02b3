"""The choice of feeders, on a simulated clock."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.feed.client.schedule import PrefetchSchedule
from gradwire.feed.sampling.plan import EpochPlan


def simulate(paces_s, batches, deaths=(), cost=lambda start: 1):
    """Returns the batches taken, the time that took, and how many were made."""
    schedule, now, made, taken = PrefetchSchedule(1 << 30), 0.0, 0, []
    pace_of = {schedule.add_feeder(now): pace for pace in paces_s}
    dying = dict(zip(deaths, pace_of, strict=False))
    schedule.restart(EpochPlan(batches, 1).tasks_from(0, 0))

    def finish_time(feeder):
        return feeder.since + pace_of[feeder] * cost(feeder.tickets[0].task.start)

    while len(taken) < batches:
        assert now < 10_000
        if len(taken) in dying:
            schedule.remove_feeder(dying.pop(len(taken)))
        schedule.assign(now)
        if schedule.window[0].done:
            taken.append(schedule.window.popleft().outcome)
            continue
        feeder = min((feeder for feeder in schedule.feeders if feeder.tickets), key=finish_time)
        if finish_time(feeder) > now + 0.05:
            now += 0.05
            schedule.find_stalled(now)
        else:
            now, made = finish_time(feeder), made + 1
            schedule.settle(feeder, feeder.tickets[0].number, feeder.tickets[0].task.start, 100)
            schedule.clock(feeder, 1, now)
    return taken, now, made


@given(
    st.lists(st.sampled_from([0.001, 0.02, 0.7, math.inf]), max_size=5),
    st.lists(st.integers(0, 59), unique=True, max_size=5),
)
def test_each_batch_comes_once_and_in_order_while_one_feeder_works(paces_s, deaths):
    assert simulate([*paces_s, 0.02], 60, deaths[: len(paces_s)])[0] == list(range(60))


@pytest.mark.parametrize("feeders", [1, 8, 64])
def test_equal_feeders_share_the_work_and_repeat_none(feeders):
    _, seconds, made = simulate([0.1] * feeders, 50 * feeders)
    assert made == 50 * feeders and seconds < 5.3


@pytest.mark.parametrize("slow_s", [0.03, 0.15, 1.0, 20.0, math.inf])
def test_a_slow_feeder_does_not_stall_the_rest(slow_s):
    alone_s = simulate([0.01, 0.01], 4000)[1]
    assert simulate([0.01, slow_s, 0.01], 4000)[1] < 1.1 * alone_s


def test_a_batch_that_is_slow_everywhere_does_not_occupy_every_feeder():
    taken, _, made = simulate([0.01] * 16, 3000, cost=lambda start: 200 if start == 100 else 1)
    assert taken == list(range(3000)) and made < 3010
