"""An assignment to a setting takes effect or raises, on every executor and sampler."""

import inspect

import numpy as np
import pytest
from zoo import Count

import vecexec


class Still:
    def get_actions(self, obs):
        return [np.zeros(len(each), int) for each in obs], None


MAKERS = {
    "Executor": lambda: vecexec.Executor(Count, 2, max_path_length=2),
    "iterative": lambda: vecexec.MetaIterativeEnvExecutor(Count, 2, 1, 2),
    "parallel": lambda: vecexec.MetaParallelEnvExecutor(Count, 2, 1, 2, workers=0),
    "MetaSampler": lambda: vecexec.MetaSampler(Count, Still(), 1, 2, 2),
    "Sampler": lambda: vecexec.Sampler(Count, vecexec.random_policy, max_path_length=2),
    "Collector": lambda: vecexec.Collector(Count, vecexec.random_policy, num_envs=2),
}
WRITABLE = {"MetaSampler": {"policy"}, "Sampler": {"policy"}, "Collector": {"policy", "tasks"}}


@pytest.mark.parametrize("name", MAKERS)
def test_each_argument_of_the_constructor_is_refused_unless_it_is_writable(name, keep):
    thing = keep(MAKERS[name]())
    parameters = inspect.signature(type(thing)).parameters.values()
    arguments = {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
    for argument in arguments - WRITABLE.get(name, set()):
        with pytest.raises(AttributeError, match=f"^{argument} cannot be assigned"):
            setattr(thing, argument, 4)


def test_a_refusal_says_what_to_do_and_leaves_the_executor_as_it_was(keep):
    envs = keep(vecexec.Executor(Count, 2, max_path_length=2, tasks=[5, 6]))
    for name, advice in [
        ("max_path_length", "constructor"),
        ("render_mode", "constructor"),
        ("task_weights", "Collector"),
        ("tasks", "edit the list"),
    ]:
        with pytest.raises(AttributeError, match=advice):
            setattr(envs, name, 4)
    envs.is_vector_env = True  # as CleanRL's scripts do
    envs.reset()
    assert envs.max_path_length == 2
    assert [envs.step([0, 0])[3].all() for _ in range(4)] == [False, True, False, True]


def test_the_meta_sampler_follows_what_it_lets_you_assign(keep):
    sampler = keep(MAKERS["MetaSampler"]())
    sampler.batch_size = 3
    assert [len(paths) for paths in sampler.obtain_samples().values()] == [3, 3]
    with pytest.raises(AttributeError, match="vec_env"):
        sampler.vec_env = keep(MAKERS["iterative"]())
