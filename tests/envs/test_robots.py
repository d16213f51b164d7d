"""`Robot`: divergence, users' own robots, rendering, and the MuJoCo hooks."""

import copy
import importlib.util
import os
import pickle
import subprocess
import sys
import types

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from helpers import assert_same, run

import vecexec
from vecexec import Executor, states
from vecexec.envs import Robot, batched, catalog

HAS_BATCH = importlib.util.find_spec("mujoco.batch") is not None
needs_batch = pytest.mark.skipif(not HAS_BATCH, reason="it needs mujoco.batch")


def twins(env_id):
    return [gym.spec(env_id), batched(env_id)] if HAS_BATCH else [env_id]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """MuJoCo logs a divergence to a file in the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("cause", ["physics", "state"])
@pytest.mark.parametrize("env_id", ["vecexec/HopperRandParams-v0", "vecexec/Walker2dRandParams-v0"])
def test_divergence_truncates_one_row_and_harms_no_other(env_id, cause, keep):
    def trace(env, harm):
        envs = keep(Executor(env, 3))
        envs.reset(seed=0)
        actions = np.full((3, *envs.single_action_space.shape), 0.1)
        last = envs.step(actions)[0]
        if harm and cause == "physics":
            envs.set_tasks([{}, {"actuator_gear": 1e14}, {}])
        if harm and cause == "state":
            state = np.r_[0, last[1]] * 1.0
            state[0] = 2e10
            mask = np.arange(3) == 1
            last = envs.reset(options={"reset_mask": mask, "init_state": state})[0]
        struck = envs.step(actions)
        envs.set_tasks([{}] * 3)
        return last, struck, envs.step(actions)

    found = [trace(env, harm=True) for env in twins(env_id)]
    assert_same(found[-1], found[0])
    last, (_, rewards, terminated, truncated, infos), after = found[0]
    assert truncated.tolist() == [False, True, False] and not terminated.any()
    assert infos["final_info"]["diverged"][1] and rewards[1] == 0
    assert_same(infos["final_obs"][1], last[1])
    assert not after[4]["diverged"].any() and after[1][1] != 0
    _, calm, calm_after = trace(env_id, harm=False)
    for ours, theirs in ((rewards, calm[1]), (after[0], calm_after[0])):
        assert_same(ours[[0, 2]], theirs[[0, 2]])


def test_a_diverged_env_stays_so_until_it_is_reset():
    env = gym.make("vecexec/HalfCheetahDir-v1").unwrapped
    first, _ = env.reset(seed=0)
    for action in (np.full(6, np.nan), np.zeros(6)):
        observation, *results, info = env.step(action)
        assert (results, info["diverged"]) == ([0, False, True], True)
        assert_same(observation, first)
    env.reset()
    assert not env.step(np.full(6, np.inf))[4]["diverged"]


class Swimmer(Robot):
    """It reads some of everything, and its tasks change the model."""

    xml = "swimmer.xml"
    frame_skip = 4

    def __init__(self, scale=1.0, **kwargs):
        self.scale = scale
        super().__init__(**kwargs)

    def draw_task(self, rng):
        return {"weight": rng.uniform(1, 2), "until": 0.2}

    def physics(self, task):
        return {"body_mass": task["weight"], "opt.density": task["weight"]}

    def observe(self, sim):
        parts = sim.qpos, sim.time[:, None], sim.body_mass, sim.subtree_linvel[:, 1], sim.cacc[:, 2]
        return self.scale * np.concatenate(parts, 1)

    def reward(self, sim, before, actions, task):
        return sim.subtree_com[:, 1, 0] - before.subtree_com[:, 1, 0], {"was": before.qpos}

    def ended(self, sim, task):
        return sim.time >= task["until"]


@needs_batch
def test_a_users_robot_has_two_twins(workers, monkeypatch):
    monkeypatch.setitem(gym.registry, "Swim-v0", None)
    del gym.registry["Swim-v0"]
    Swimmer.register("Swim-v0", max_episode_steps=9, scale=2.0)
    tasks = [*Swimmer().sample_tasks(2, seed=0), {"weight": 1, "until": 99}]
    found = []
    for env, layout in (("Swim-v0", 0), (batched("Swim-v0"), workers)):
        settings = {"max_path_length": None, "seed": 0, "num_envs": 4, "workers": layout}
        with vecexec.Sampler(env, vecexec.random_policy, **settings) as sampler:
            found.append(sampler.sample(2, tasks=tasks))
    assert_same(*found)
    assert found[0].lengths.tolist() == [5, 5, 5, 5, 9, 9]
    assert (found[0].final_observations[:, -9:-7] != 0).all()
    assert_same(2 * found[0].env_infos["was"], found[0].observations[:, :5])
    assert type(gym.make_vec("Swim-v0", 2)) is Executor


class Reaching(Robot):
    xml = "arm.xml"

    def prepare(self, model):
        self.tip = model.site("tip").id
        model.body_mass[1] *= 5

    def draw_task(self, rng):
        return {"angle": rng.uniform()}

    def physics(self, task):
        return {"body_mass": 2}

    def draw_start(self, rng, task):
        return self.init_qpos + task["angle"], np.zeros(1)

    def observe(self, sim):
        return np.hstack([sim.sensordata, sim.site_xpos[:, self.tip], sim.body_mass[:, 1:]])

    def reward(self, sim, before, actions, task):
        return sim.cfrc_int[:, 1, 5]


ARM = """<mujoco><worldbody><body><joint name="j"/><geom size=".1" mass="1"/>
<site name="tip" pos="1 0 0"/></body></worldbody><actuator><motor joint="j"/></actuator>
<sensor><jointpos joint="j"/></sensor></mujoco>"""


def test_a_robot_keeps_its_sensors_and_edits_and_may_start_by_its_task(tmp_path, keep):
    (tmp_path / "arm.xml").write_text(ARM)
    gym.registry.pop("Reaching-v0", None)
    Reaching.register("Reaching-v0")
    for env in twins("Reaching-v0"):
        envs = keep(Executor(env, 2))
        envs.set_tasks([{"angle": 0.0}, {"angle": np.pi}])
        assert envs.call("get_task") == ({"angle": 0.0}, {"angle": np.pi})
        np.testing.assert_allclose(
            envs.reset()[0], [[0, 1, 0, 0, 10], [np.pi, -1, 0, 0, 10]], atol=1e-9
        )
        assert envs.step(np.zeros((2, 1)))[1] == pytest.approx([98.1] * 2)
    del gym.registry["Reaching-v0"]


@needs_batch
def test_a_model_that_is_edited_too_late_is_refused(monkeypatch):
    class Late(Swimmer):
        def __init__(self):
            super().__init__()
            self.model.body_mass[1] = 1

    monkeypatch.setitem(gym.registry, "Late-v0", gym.envs.registration.EnvSpec("Late-v0", Late))
    with pytest.raises(vecexec.EnvError, match=r"must edit its model in prepare\(model\)"):
        Executor(batched("Late-v0"))


def test_a_copy_has_the_arguments_and_the_task():
    env = Swimmer(3.0)
    env.set_task({"weight": 2, "until": 1})
    for other in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
        assert_same(other.reset(seed=0), env.reset(seed=0))
    assert vecexec.testing.check_env(env) == []


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"xml": "nowhere.xml"}, FileNotFoundError, "xml must be an MJCF file"),
        ({"frame_skip": 0}, ValueError, "frame_skip must be at least 1"),
        ({"draw_task": lambda *_: 1.0}, TypeError, "draw_task must return a dict"),
        ({"observe": Robot.observe}, NotImplementedError, r"must define observe\(sim\)"),
        ({"observe": lambda _, sim: sim.qpos.ravel()}, ValueError, "observe must give one row"),
        ({"observe": lambda _, sim: sim.qpoz}, AttributeError, "got 'qpoz'"),
        ({"observe": lambda _, sim: sim.qfrc_inverse}, AttributeError, "that a step computes"),
        ({"reward": lambda _, sim, *a: sim.qpos.sum()}, ValueError, "reward must give one row"),
        ({"ended": lambda _, sim, k: sim.qpos[0] > 0}, ValueError, "ended must give one row"),
        ({"ended": lambda _, sim, k: sim.time}, ValueError, "ended must give booleans"),
        ({"observe": lambda _, sim: {"q": sim.qpos}}, ValueError, r"\(2, size\), got dict"),
        ({"observe": lambda _, sim: sim.opt}, AttributeError, "options are in self.model"),
        ({"observe": lambda me, sim: me.data.qpos}, RuntimeError, "must not use self.data"),
        ({"observe": lambda me, sim: me.get_task()}, RuntimeError, "Use their argument task"),
        ({"observe": lambda _, sim: sim.qpos + len(sim.qpos)}, ValueError, "each row by itself"),
        (
            {"observe": lambda me, sim: sim.qpos * me.model.body_mass[1]},
            ValueError,
            "observe must not read of self.model what a task scales",
        ),
        ({"ended": lambda _, sim, k: np.copyto(k["until"], 0)}, ValueError, "read-only"),
        ({"draw_start": lambda me, *_: me.init_qpos}, ValueError, "draw_start must return a qpos"),
        ({"physics": lambda *_: None}, TypeError, "physics must return a dict"),
        ({"physics": lambda *_: {"actuator_ctrlrange": 2}}, ValueError, "task must not scale"),
        ({"fields": "xpos"}, TypeError, "fields must be a list"),
    ],
)
def test_a_faulty_definition_is_named_when_it_is_built(members, error, message):
    with pytest.raises(error, match=message):
        type("Faulty", (Swimmer,), members)()


def test_a_field_that_is_read_only_later_must_be_named():
    def observe(self, sim):
        return sim.xpos[:, 1] if sim.time[0] > 0.02 else sim.qpos[:, :3]

    for fields in ([], ["xpos"]):
        env = type("Late", (Swimmer,), {"observe": observe, "fields": fields})()
        env.reset(seed=0)
        if fields:
            assert_same(env.step([0, 0])[0], env.data.xpos[1])
        else:
            with pytest.raises(AttributeError, match=r"fields = \['xpos'\]"):
                env.step([0, 0])


def test_without_mujoco_batch_the_twin_is_refused_and_the_single_env_works():
    code = """
        import sys, gymnasium as gym, mujoco, vecexec
        from vecexec._util import libmujoco
        libmujoco.has_batches = lambda: False
        vecexec.Executor("Ant-v5", 2).reset()
        gym.make("vecexec/AntDir-v1").reset()
        vecexec.Executor(vecexec.envs.batched("vecexec/DarkRoom-v0")).reset()
        try:
            vecexec.envs.batched("vecexec/AntDir-v1")
        except ImportError as error:
            print(error)
    """
    assert "need MuJoCo 3.17 or later" in run(code)[0]


def test_the_robots_render():
    code = """if True:
        import sys, gymnasium as gym, vecexec
        for env_id in sys.argv[1:]:
            with gym.make(env_id, render_mode="rgb_array", width=96, height=64) as env:
                env.reset(seed=0)
                first = env.render()
                for _ in range(5):
                    env.step(env.action_space.high)
                assert first.shape == (64, 96, 3) and (first != env.render()).any(), env_id
    """
    variables = {"MUJOCO_GL": "osmesa", **os.environ}
    probe = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8)"]
    if subprocess.run(probe, env=variables, capture_output=True).returncode:
        pytest.skip("it needs OpenGL: install OSMesa, or set MUJOCO_GL")
    command = [sys.executable, "-c", code, *list(catalog.BENCHMARK)[:8]]
    subprocess.run(command, env=variables, check=True)


BALL = """<mujoco><worldbody><geom type="box" size="1 1 .1"/><body pos="0 0 1"><freejoint/>
<geom size="{}" pos="0 0 {}"/><geom size=".01" pos=".01 0 0"/></body></worldbody></mujoco>"""


@pytest.mark.parametrize(
    ("name", "scaled"), [("geom_size", (0.9, -0.1)), ("geom_pos", (0.1, -0.9))]
)
def test_scaled_geometry_has_the_right_contacts_or_is_refused(name, scaled):
    def contacts(model):
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)
        return data.contact.dist.tolist()

    env = types.SimpleNamespace(model=mujoco.MjModel.from_xml_string(BALL.format(0.1, -0.1)))
    task = {name: [[1], [9], [1]]}
    if hasattr(mujoco.MjModel, "_setconst_inputs"):  # from 3.17 on
        vecexec.tasks.scale_mujoco(env, task)
        compiled = mujoco.MjModel.from_xml_string(BALL.format(*scaled))
        assert contacts(env.model) == pytest.approx(contacts(compiled)) == [pytest.approx(-0.1)]
    else:
        with pytest.raises(ValueError, match=f"'{name}' cannot be .* though 3.17 does"):
            vecexec.tasks.scale_mujoco(env, task)
        assert env.model.geom_size[1, 0] == 0.1


@pytest.mark.parametrize(("env_id", "forces"), [("Ant-v5", 78), ("Humanoid-v5", 78)])
def test_set_mujoco_gives_the_contact_forces_of_its_state(env_id, forces):
    env, other = gym.make(env_id), gym.make(env_id)
    env.reset(seed=0)
    for _ in range(200):  # until it has come to rest
        expected = env.step(np.zeros(env.action_space.shape))[0][-forces:]
    other.reset(seed=1)
    found = states.set_mujoco(other, states.get_mujoco(env))[-forces:]
    assert abs(expected).max() >= 1
    np.testing.assert_allclose(found, expected, atol=0.1 * abs(expected).max())


@pytest.mark.parametrize(("state", "message"), [([0], "have shape"), ([np.nan] * 10, "be finite")])
def test_a_wrong_first_state_is_refused(state, message):
    with pytest.raises(ValueError, match=f"the state must {message}"):
        Swimmer().reset(options={"init_state": state})
