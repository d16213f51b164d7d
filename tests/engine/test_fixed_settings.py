"""An assignment to a setting takes effect or raises, on every executor and sampler."""

import inspect

import numpy as np
import pytest
from zoo import Count, zeros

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
    "MetaEvaluator": lambda: vecexec.MetaEvaluator(
        Count,
        sample_tasks=range,
        n_test_tasks=1,
        n_exploration_eps=1,
        n_test_episodes=1,
        max_path_length=2,
    ),
    "rollouts": lambda: vecexec.ParallelRolloutSampler(Count, zeros, 0, min_rollouts=1),
    "exploration": lambda: vecexec.ParameterExplorationSampler(Count, zeros, 1, 1, 0),
    "Batcher": lambda: vecexec.Batcher(Count, zeros, 2, num_envs=1, workers=1),
}
WRITABLE = {
    "MetaSampler": {"policy"},
    "Sampler": {"policy"},
    "Collector": {"policy", "tasks"},
    "rollouts": {"policy", "min_rollouts", "min_steps", "show_progress_bar"},
    "exploration": {"policy", "num_init_states_per_domain", "num_domains"},
    "Batcher": {"policy", "n_timesteps"},
}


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


def test_harmless_assignments_are_allowed(keep):
    class Mine(vecexec.Sampler):
        def __init__(self):
            super().__init__(Count, zeros, max_path_length=2)
            self.tasks = [1, 2]

    sampler, envs = keep(Mine()), keep(MAKERS["Executor"]())
    envs.num_envs = 2
    assert len(sampler.sample(1, tasks=sampler.tasks)) == envs.num_envs
    with pytest.raises(AttributeError, match="max_path_length cannot be assigned"):
        sampler.max_path_length = 3


def test_the_meta_sampler_follows_what_it_lets_you_assign(keep):
    sampler = keep(MAKERS["MetaSampler"]())
    sampler.batch_size = 3
    assert [len(paths) for paths in sampler.obtain_samples().values()] == [3, 3]
    with pytest.raises(AttributeError, match="vec_env"):
        sampler.vec_env = keep(MAKERS["iterative"]())
