import pytest

from distlog.run.stragglers import Episodes, slow_ranks


def blamed(*windows, stages=None, waited=0):
    """Each window has ten steps of 1 s. Gives each alert's key, ranks and first step."""
    episodes, found = Episodes(), []
    for place, timers in enumerate(windows):
        size = len(next(iter(timers.values())))
        named = {"step": [1.0] * size, **timers}
        times = {f"time/{name}": dict(enumerate(values)) for name, values in named.items()}
        for slow, since in episodes.see(slow_ranks(times, stages, waited), 10 * place + 1):
            found.append((slow.key.removeprefix("time/"), list(slow.excess), since))
    return found


SLOW, EQUAL = {"data": [0.1, 0.1, 0.5, 0.1]}, {"data": [0.1, 0.11, 0.09, 0.1]}


@pytest.mark.parametrize(
    ("windows", "since"),
    [
        ([SLOW] * 9, [1]),
        ([EQUAL] * 9, []),
        ([SLOW] + [EQUAL] * 9, []),
        ([EQUAL] * 96 + [SLOW] * 4, [961]),
        ([SLOW, SLOW, EQUAL] * 3, []),
        ([SLOW] * 3 + [EQUAL] + [SLOW] * 3, [1]),
        ([SLOW] * 3 + [EQUAL] * 3 + [SLOW] * 3, [1, 61]),
    ],
)
def test_each_lasting_episode_is_blamed_once(windows, since):
    assert blamed(*windows) == [("data", [2], step) for step in since]


@pytest.mark.parametrize(
    ("timers", "expected"),
    [
        ({"data": [0.001, 0.05]}, None),  # fifty times slower, but a twentieth of the step
        ({"step": [1, 1, 9]}, None),
        ({"data": [0, 0.5], "backward": [0.7, 0.2]}, ("data", [1])),
        ({"data": [0, 0, 0], "forward": [0.6, 0.1, 0.1]}, ("forward", [0])),
        (
            {"forward": [0.1] * 4 + [0.6] * 4, "backward": [0.8] * 4 + [0.3] * 4},
            ("forward", [4, 5, 6, 7]),
        ),
        ({"data": [0.5, 0.5, 0.5, 0], "backward": [0.2, 0.2, 0.2, 0.7]}, None),  # rank 3 waits
        ({"backward": [0.7, 0.2]}, ("step", [1])),
        ({"data": [0] * 4, "backward": [0.7, 0.7, 0.2, 0.7]}, ("step", [2])),
        ({"backward": [0.2, 0.2, 0.7, 0.2]}, ("backward", [2])),
        ({"step": [1, 1.5], "backward": [0.2, 0.7]}, ("backward", [1])),  # nobody waits
    ],
)
def test_the_slow_are_blamed_and_not_those_who_wait_for_them(timers, expected):
    assert blamed(*[timers] * 5) == ([(*expected, 1)] if expected else [])


def test_ranks_are_compared_within_their_pipeline_stage():
    stages = {0: 0, 1: 0, 2: 1, 3: 1}
    assert blamed(*[{"forward": [0.1, 0.1, 0.6, 0.6]}] * 5, stages=stages) == []
    assert blamed(*[{"forward": [0.1, 0.4, 0.6, 0.6]}] * 5, stages=stages) == [("forward", [1], 1)]


def test_waiting_for_another_ranks_phase_is_not_straggling():
    assert blamed(*[{"backward": [0.5, 5.5]}] * 5, waited=5) == []
    assert blamed(*[{"data": [0, 6]}] * 5, waited=5) == [("data", [1], 1)]
