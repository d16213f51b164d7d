"""Every edit of a model holds as MuJoCo means it, or is refused. Unusual models run as twins."""

import importlib.util
import types

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same

import vecexec
from vecexec.envs import Robot, batched
from vecexec.tasks import scale_mujoco, set_attributes

mujoco = pytest.importorskip("mujoco")
needs_batch = pytest.mark.skipif(
    importlib.util.find_spec("mujoco.batch") is None, reason="it needs mujoco.batch"
)

CUBE = " ".join(f"{x} {y} {z}" for x in (-1, 1) for y in (-1, 1) for z in (-1, 1))
WORLD = f"""<mujoco>{{}}<asset><mesh name="cube" scale=".1 .1 .1" vertex="{CUBE}"/></asset>
<worldbody><geom type="plane" size="5 5 1"/><body pos="2 0 1"><geom size=".1"/></body>
<body pos="0 0 .15"><freejoint/><geom type="mesh" mesh="cube"/></body>
<body pos="1 0 1"><joint name="j" damping="1"/><geom size=".1" pos=".2 0 0"/></body></worldbody>
<actuator><motor joint="j"/></actuator></mujoco>"""


def robot(folder, header="", **methods):
    (folder / "robot.xml").write_text(WORLD.format(header))
    members = {
        "xml": str(folder / "robot.xml"),
        "reset_noise": 0.001,
        "draw_task": lambda self, rng: {"mass": rng.uniform(0.5, 2)},
        "physics": lambda self, task: {"body_mass": task["mass"]},
        "observe": lambda self, sim: np.concatenate([sim.qvel, sim.cfrc_ext[:, -2]], 1),
        "reward": lambda self, sim, before, actions, task: sim.qpos[:, 2],
    }
    return type("Cube", (Robot,), members | methods)


def both_twins(env_id, steps, **kwargs):
    tasks, found = gym.make(env_id).unwrapped.sample_tasks(2, seed=0), []
    for env in (lambda: gym.make(env_id, **kwargs), batched(env_id, **kwargs)):
        settings = {"max_path_length": steps, "num_envs": 2, "seed": 0}
        with vecexec.Sampler(env, vecexec.random_policy, **settings) as sampler:
            found.append(sampler.sample(2, tasks=tasks).padded())
    assert_same(*found)
    return found[0]


def test_a_mass_from_prepare_falls_at_g(tmp_path):
    def prepare(self, model):
        model.body_mass[2] *= 3

    env = robot(tmp_path, prepare=prepare, physics=lambda self, task: {}, reset_noise=0)()
    env.reset(seed=0)
    assert env.step(np.zeros(1))[0][2] / env.dt == pytest.approx(-9.81)


@needs_batch
@pytest.mark.parametrize(
    "header", ['<option><flag sleep="enable"/></option>', '<compiler fusestatic="true"/>']
)
def test_twins_agree_on_an_unusual_model(header, tmp_path):
    robot(tmp_path, header).register("Cube-v0")
    forces = both_twins("Cube-v0", 120)["observations"][..., -1]
    assert forces.max() > 10  # the floor holds the cube
    del gym.registry["Cube-v0"]


@needs_batch
def test_twins_read_any_array_of_the_model(tmp_path):
    def observe(self, sim):
        parts = sim.mesh_vert[:, 0], sim.body_parentid, sim.body_mass, sim.body_subtreemass
        return np.concatenate(parts, 1)

    robot(tmp_path, observe=observe).register("Cube-v0")
    assert len(np.unique(both_twins("Cube-v0", 2)["observations"][..., -1])) == 2
    del gym.registry["Cube-v0"]


@needs_batch
@pytest.mark.parametrize(("name", "bound"), [("SparsePoint-v0", 0.1), ("HumanoidDir-v0", 0.4)])
def test_normalized_actions_are_scaled_to_the_bounds(name, bound):
    actions = both_twins(f"vecexec/{name}", 5, normalized_actions=True)["actions"]
    assert 0.9 < abs(actions).max() <= 1
    plain, normalized = (gym.make(f"vecexec/{name}", normalized_actions=x) for x in (False, True))
    plain.reset(seed=0), normalized.reset(seed=0)
    for action in 1.5 * actions[0].astype(float):
        assert_same(normalized.step(action)[:2], plain.step(bound * action)[:2])


def test_the_cheetah_has_its_masses_without_settotalmass(recwarn):
    ours = gym.make("vecexec/HalfCheetahVel-v1").unwrapped.model
    assert not [each for each in recwarn if "settotalmass" in str(each.message)]
    stock = gym.make("HalfCheetah-v5").unwrapped.model
    for name in ("body_mass", "body_inertia", "dof_invweight0"):
        assert_same(getattr(ours, name), getattr(stock, name))
    assert ours.stat.meaninertia == pytest.approx(stock.stat.meaninertia, rel=1e-14)


def holders():
    model = mujoco.MjModel.from_xml_string(WORLD.format(""))
    physics = types.SimpleNamespace(model=types.SimpleNamespace(ptr=model))
    return model, types.SimpleNamespace(model=model), types.SimpleNamespace(physics=physics)


def test_each_hook_and_dm_controls_form_take_the_one_road():
    expected, env, _ = holders()
    scale_mujoco(env, {"body_mass": 2})
    first, env, _ = holders()
    set_attributes(env, {"model.body_mass": 2 * first.body_mass})
    second, _, env = holders()
    scale_mujoco(env, {"body_mass": 2})
    for model in (first, second):
        assert_same(model.dof_invweight0, expected.dof_invweight0)
    assert (expected.dof_invweight0 != holders()[0].dof_invweight0).any()
    with pytest.raises(TypeError, match=r"MjModel in env\.model or env\.physics\.model"):
        scale_mujoco(types.SimpleNamespace(), {})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            {"geom_size": 2},
            r"geoms \[2\], whose size MuJoCo takes from|cannot be changed on MuJoCo",
        ),
        ({"jnt_stiffness": 2}, "would change nothing"),
        ({"opt.gravity": [2, 2, 1]}, "would change nothing"),
        ({"body_subtreemass": 2}, "derives it from other fields"),
    ],
)
def test_a_factor_that_would_do_nothing_is_refused(task, message):
    with pytest.raises(ValueError, match=message):
        scale_mujoco(holders()[1], task)


@needs_batch
def test_both_twins_refuse_a_derived_field_and_take_the_next_task(keep):
    env = gym.make("vecexec/HopperRandParams-v0").unwrapped
    envs = keep(vecexec.Executor(batched("vecexec/HopperRandParams-v0")))
    for set_task in (env.set_task, lambda task: envs.set_tasks([task])):
        with pytest.raises((ValueError, vecexec.EnvError), match="MuJoCo derives it"):
            set_task({"body_subtreemass": 2.0})
        set_task({"body_mass": 1.2})
    assert_same(envs.reset(seed=0)[0][0], env.reset(seed=0)[0])
    assert_same(envs.step(np.ones((1, 3)))[0][0], env.step(np.ones(3))[0])


def test_scale_mujoco_refuses_a_negative_mass_and_a_field_that_was_set_meanwhile():
    env = gym.make("Hopper-v5").unwrapped
    with pytest.raises(ValueError, match="must be positive"):
        scale_mujoco(env, {"body_mass": -1})
    scale_mujoco(env, {"dof_damping": 2})
    env.model.dof_damping[:] = 5
    with pytest.raises(ValueError, match="something else has set it"):
        scale_mujoco(env, {"dof_damping": 2})
