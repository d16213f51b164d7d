"""A collector's checkpoint keeps what its draws depend on, or refuses to load beside others."""

import dataclasses
import functools
import json

import numpy as np
import pytest
from zoo import Count, zeros

from vecexec import Collector
from vecexec.tasks import per_env


def make(tasks=(1, 2), **settings):
    return Collector(Count, zeros, num_envs=2, tasks=tasks, seed=0, **settings)


def checkpoint(weights=None):
    with make() as collector:
        collector.task_weights = weights
        collector.collect(5)
        return json.loads(json.dumps(collector.state_dict()))


def test_it_keeps_the_weights():
    with make([1.0, np.int64(2)]) as resumed:
        resumed.load_state_dict(checkpoint(np.array([0, 3])))
        assert resumed.task_weights.tolist() == [0, 3]
        assert resumed.collect(20).tasks == {1: 2}
        resumed.load_state_dict(checkpoint())
        assert resumed.task_weights is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": [2, 1]}, "a list of 2, got a list of 2 with other values"),
        ({"tasks": [1, 2, 3]}, "a list of 2, got a list of 3"),
        ({"tasks": lambda rng: 1}, "a list of 2, got a function"),
        ({"tasks": per_env([[1], [2]])}, "got a list of 1, a list of 1"),
        ({"trial_length": 3}, "trial_length must be 1, as in the checkpoint, got 3"),
    ],
)
def test_it_is_refused_beside_other_settings_and_changes_nothing(settings, message):
    with make(**settings) as collector:
        before = collector.state_dict()
        with pytest.raises(ValueError, match=message):
            collector.load_state_dict(checkpoint([1, 2]))
        assert collector.state_dict() == before


def test_it_goes_with_the_list_as_it_was_last_edited():
    tasks = [1, 2]
    with make(tasks) as collector, make([1, 3]) as resumed:
        collector.collect(9)
        tasks[1] = 3
        resumed.load_state_dict(collector.state_dict())
        found = resumed.collect(30).tasks
    assert sorted(found.values()) == [1, 3] and 1 not in found


@dataclasses.dataclass
class Level:
    size: int

    @functools.cached_property
    def area(self):
        return self.size**2


def test_reading_a_cached_property_does_not_change_a_task():
    used, fresh = Level(3), Level(3)
    assert used.area == 9
    with make([used]) as collector, make([fresh]) as resumed:
        resumed.load_state_dict(collector.state_dict())
        assert resumed.state_dict() == collector.state_dict()


def test_other_tasks_can_be_assigned_after_loading():
    with make(tasks=None) as resumed:
        resumed.load_state_dict(checkpoint([1, 2]))
        resumed.tasks, resumed.task_weights = [1, 2, 3], [0, 0, 1]
        assert resumed.collect(9).tasks == {2: 3}


@pytest.mark.parametrize("key", ["trials", "ids", "next_id", "functions", "task_weights"])
def test_an_absurd_entry_is_refused(key):
    state = checkpoint()
    holder = state if key in state else state["tasks"]
    holder[key] = {"trials": [2**63, 1], "ids": [2**63, 1], "task_weights": [[1]]}.get(key, 2**63)
    with make() as collector, pytest.raises(ValueError, match="state"):
        collector.load_state_dict(state)
