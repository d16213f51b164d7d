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
        ({"geom_size": 2}, r"rows \[2\]: MuJoCo takes their size from their meshes"),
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


INERTIAL = '<inertial pos="0 0 0" mass="1" diaginertia=".01 .012 .014"/>'
RIG = f"""<mujoco><worldbody><geom type="plane" size="9 9 1"/>
<body pos="{{free_pos}}">{INERTIAL}<freejoint/><geom size=".1" margin="{{margin}}"/></body>
<body pos="{{arm_pos}}" gravcomp="{{gravcomp}}">{INERTIAL}<site pos="{{site_pos}}"/>
<joint name="arm" axis="0 1 0" pos="-.2 0 0" range="{{range}}"/></body>
<body pos="2 0 1">{INERTIAL}<joint axis="0 1 0" pos="{{wheel_pos}}"/></body>
<body name="mocap" mocap="true" pos="3 0 1"/>
<body name="hand" pos="{{hand_pos}}">{INERTIAL}<joint type="slide" axis="0 0 1"/></body>
<body name="tied" pos="4 0 1">{INERTIAL}<freejoint/></body></worldbody>
<equality><weld body1="mocap" body2="hand"/><connect body1="tied" anchor="{{anchor}}"/></equality>
<actuator><motor joint="arm" forcerange="{{forces}}"/></actuator></mujoco>"""
# For each blank of RIG: its usual value, another, and the fields that an edit sets for that.
BLANKS = {
    "free_pos": ("1 0 .3", "1 0 2", ["body_pos"]),
    "margin": ("0", ".05", ["geom_margin"]),
    "arm_pos": ("0 0 1", "0 0 2", ["body_pos"]),
    "gravcomp": ("0", "1", ["body_gravcomp"]),
    "site_pos": ("0 0 0", ".1 0 0", ["site_pos"]),
    "range": ("0 0", "-9 9", ["jnt_range", "jnt_limited"]),
    "wheel_pos": ("0 0 0", ".1 0 0", ["jnt_pos"]),
    "hand_pos": ("3 0 .8", "3 0 .5", ["body_pos"]),
    "anchor": (".1 0 0", ".2 0 .1", ["eq_data"]),
    "forces": ("0 0", "-.1 .1", ["actuator_forcerange"]),
}
REFUSED = {"free_pos", "wheel_pos", "forces"}
if not hasattr(mujoco.MjModel, "_setconst_inputs"):  # before 3.17
    REFUSED |= {"margin", "gravcomp", "site_pos", "hand_pos"}


def rig(**blanks):
    return RIG.format(**{name: each[0] for name, each in BLANKS.items()} | blanks)


def motion(model):
    data = mujoco.MjData(model)
    data.ctrl = 1
    mujoco.mj_step(model, data, 200)
    return np.concatenate([data.qpos, data.xpos.ravel(), data.site_xpos[0]])


def rigged(folder, **methods):
    cls = robot(folder, **methods)
    (folder / "robot.xml").write_text(rig())
    return cls


@pytest.mark.parametrize("in_prepare", [False, True])
@pytest.mark.parametrize("blank", BLANKS)
def test_an_edit_acts_as_the_recompiled_model_or_is_refused(blank, in_prepare, tmp_path):
    _, other, fields = BLANKS[blank]
    model, compiled = (mujoco.MjModel.from_xml_string(x) for x in (rig(), rig(**{blank: other})))
    env, as_built = types.SimpleNamespace(model=model), motion(model)
    values = {name: getattr(compiled, name).copy() for name in fields}
    if blank == "anchor":  # MuJoCo is to compute where the anchor lies in the second body
        values["eq_data"][:, 3:] = model.eq_data[:, 3:]

    def prepare(self, model):
        for name, value in values.items():
            setattr(model, name, value)

    def edited():
        if in_prepare:
            return rigged(tmp_path, prepare=prepare, physics=lambda self, task: {})().model
        set_attributes(env, {f"model.{name}": value for name, value in values.items()})
        return model

    assert not np.allclose(motion(compiled), as_built)
    if blank in REFUSED:
        with pytest.raises(ValueError, match=f"'{fields[0]}' cannot be changed in the rows"):
            edited()
    else:
        np.testing.assert_allclose(motion(edited()), motion(compiled), atol=1e-7)
        set_attributes(env, {})
    assert_same(motion(model), as_built)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("jnt_range", [-1, 1], "unless you also set jnt_limited"),
        ("jnt_type", 2, "has built the rest of the model on it"),
        ("mesh_scale", 2, "has built the rest of the model on it"),
        ("body_quat", [1, 1, 0, 0], "length of 1"),
        ("body_mass", [1, 2], r"must have shape \(4,\)"),
        ("body_subtreemass", 2, "derives it from other fields"),
    ],
)
def test_a_refused_task_leaves_the_last_one_in_place(name, value, message):
    model, env, _ = holders()
    set_attributes(env, {"model.dof_damping": 3})
    with pytest.raises(ValueError, match=message):
        set_attributes(env, {"model.opt.gravity": [0, 0, 1], f"model.{name}": value})
    assert (model.dof_damping == 3).all() and model.opt.gravity[2] == -9.81
    assert_same(getattr(model, name), getattr(holders()[0], name))


def hold_hand_at_mocap(model):
    model.eq_data[0, 3:10] = 0, 0, 0, 1, 0, 0, 0


def test_a_factor_of_1_keeps_what_the_env_has_written_into_its_model():
    model = mujoco.MjModel.from_xml_string(rig())
    hold_hand_at_mocap(model)
    model.site_pos[0] = 1, 0, 0  # which MuJoCo ignores, since the site was compiled at its body
    model.stat.extent = 7
    before = motion(model)
    scale_mujoco(types.SimpleNamespace(model=model), {"body_mass": 1})
    assert_same(motion(model), before)
    assert model.stat.extent == 7


@needs_batch
def test_both_twins_keep_a_weld_that_prepare_has_set(tmp_path):
    def observe(self, sim):
        return sim.xpos[:, 5].copy()

    cls = rigged(tmp_path, prepare=lambda self, model: hold_hand_at_mocap(model), observe=observe)
    cls.register("Cube-v0")
    heights = both_twins("Cube-v0", 30)["observations"][:, -1, 2]
    del gym.registry["Cube-v0"]
    np.testing.assert_allclose(heights, 1, atol=0.01)  # and not 0.8, as compiled


@needs_batch
def test_the_stock_twin_refuses_what_single_envs_refuse(keep):
    envs = keep(vecexec.Executor("Ant-v5", 2, set_task=scale_mujoco))
    with pytest.raises(vecexec.EnvError, match="a free body takes its pose from qpos0"):
        envs.set_tasks([{"body_pos": 2}] * 2)


def test_timestep_is_refused_if_prepare_sets_another(tmp_path):
    cls = robot(tmp_path, prepare=lambda self, model: setattr(model.opt, "timestep", 0.005))
    assert cls().dt == cls(timestep=0.005).dt == 0.025
    with pytest.raises(ValueError, match=r"timestep must be None, since Cube\.prepare sets"):
        cls(timestep=0.001)


@pytest.mark.parametrize("mass", [0.0, -1.0, np.nan])
def test_an_impossible_mass_is_refused(mass):
    env = gym.make("Hopper-v5").unwrapped
    before = env.model.body_mass.copy()
    with pytest.raises(ValueError, match="the new values must be"):
        vecexec.tasks.set_attributes(env, {"model.body_mass": [*before[:-1], mass]})
    assert np.array_equal(env.model.body_mass, before)
