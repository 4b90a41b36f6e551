import importlib.util
import json
import subprocess
import sys
import textwrap

import gymnasium
import numpy as np
import pytest

from antiexplore.data.sources.d4rl import get_d4rl_datasets
from antiexplore.envs.lookup import create_env_factory, restore_env_factory
from antiexplore.utils.errors import UserError

ROBOT_SOURCE = """
import gymnasium, numpy as np

class Robot(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (2, 2))
    action_space = gymnasium.spaces.Box(0, 100, (1, 2))
    state = np.zeros((2, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        self.state += action[0, 1]
        return self.state, 1.0, False, False, {"is_success": True}
"""


gymnasium.register("Broken-v0", lambda: 1 / 0)


def run_python(directory, code):
    (directory / "script.py").write_text(code)
    return subprocess.run(
        [sys.executable, "script.py"], cwd=directory, capture_output=True, text=True, check=False
    )


@pytest.mark.slow
@pytest.mark.processes
def test_envs_from_a_script_or_module_work_in_worker_processes(tmp_path):
    (tmp_path / "robots.py").write_text(ROBOT_SOURCE + "gymnasium.register('InModule-v0', Robot)")
    script = ROBOT_SOURCE + textwrap.dedent("""
        from antiexplore.envs.lookup import create_env_factory
        from antiexplore.utils.processes import create_process_pool

        gymnasium.register("ByClass-v0", Robot)
        gymnasium.register("ByName-v0", "__main__:Robot")
        factories = [create_env_factory(name) for name in ("ByClass-v0", "ByName-v0", "robots:InModule-v0")]
        with create_process_pool(1) as pool:
            print(list(pool.map(lambda factory: len(factory.make().reset()[0]), factories)))
    """)
    result = run_python(tmp_path, script)
    assert result.stdout == "[4, 4, 4]\n", result.stderr


def test_user_env_gets_flat_copied_observations_and_a_step_limit(tmp_path, monkeypatch):
    (tmp_path / "flat_robots.py").write_text(ROBOT_SOURCE + "gymnasium.register('Flat-v0', Robot)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with create_env_factory("flat_robots:Flat-v0").make() as env:
        first, _ = env.reset(seed=0)
        outcomes = [env.step(np.array([0.0, 2.0])) for _ in range(1000)]
    assert first.tolist() == [0, 0, 0, 0]
    assert outcomes[0][0].tolist() == [2, 2, 2, 2]
    assert outcomes[0][4]["success"]
    assert [outcome[3] for outcome in outcomes] == [False] * 999 + [True]


@pytest.mark.slow
def test_mujoco_prints_nothing_and_writes_no_log_file(tmp_path):
    script = """
        import sys
        import numpy as np
        from antiexplore.data.loading import load_dataset
        from antiexplore.envs.lookup import create_env_factory

        for name in ("antiexplore/HalfCheetah-v0", "HalfCheetah-v4", "AdroitHandPen-v1"):
            env = create_env_factory(name).make()
            env.reset(seed=0)
            env.step(np.full(len(env.action_low), np.nan))
        assert "torch" not in sys.modules and "minari" not in sys.modules
    """
    result = run_python(tmp_path, textwrap.dedent(script))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("Hoper-v5", "Did you mean: `Hopper`"),
        ("no_such_module:Robot-v0", "Cannot import 'no_such_module'"),
        (".robots:Robot-v0", "Cannot import '.robots'"),
        ("not an id", "Unknown environment"),
        ("Broken-v0", "Cannot make Broken-v0 .ZeroDivisionError"),
    ],
)
def test_unusable_env_error_names_the_cause(env_id, message):
    with pytest.raises(UserError, match=message) as error:
        create_env_factory(env_id).make()
    assert len(str(error.value).splitlines()) <= 2


def test_description_restores_an_equal_factory():
    factory = get_d4rl_datasets()["door-human-v1"].create_env_factory()
    description = json.loads(json.dumps(factory.describe()))
    assert restore_env_factory(description) == factory
    assert description["fidelity"] == "approximate"


@pytest.mark.parametrize("change", [{"kwargs": {"healthy_reward": 2}}, {"step_limit": 10}])
def test_modified_task_loses_its_fidelity(change):
    description = get_d4rl_datasets()["hopper-medium-v2"].create_env_factory().describe()
    assert restore_env_factory(description | change).fidelity == "own"


def test_description_imports_no_module(tmp_path, monkeypatch):
    (tmp_path / "untrusted_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    description = create_env_factory("Pendulum-v1").describe() | {"name": "untrusted_module:Pendulum-v1"}
    with pytest.raises(UserError, match="Unknown environment"):
        restore_env_factory(description)
    assert "untrusted_module" not in sys.modules


def test_registered_wrappers_apply_once_and_stay_out_of_the_description():
    doubling = gymnasium.wrappers.TransformReward.wrapper_spec(func=lambda reward: 2 * reward)
    gymnasium.register(
        "Doubled-v0", gymnasium.spec("Pendulum-v1").entry_point, additional_wrappers=(doubling,)
    )
    description = json.loads(json.dumps(create_env_factory("Doubled-v0").describe()))
    description["wrappers"].append({"name": "TransformReward", "kwargs": None})  # as Minari records it
    envs = [restore_env_factory(description).make(), create_env_factory("Pendulum-v1").make()]
    doubled, plain = [(env.reset(seed=0), env.step(np.zeros(1)))[1][1] for env in envs]
    assert doubled == 2 * plain


HAS_D4RL = importlib.util.find_spec("d4rl") is not None


@pytest.mark.skipif(HAS_D4RL, reason="the d4rl package is installed")
def test_missing_d4rl_package_raises():
    with pytest.raises(UserError, match="d4rl package is not installed"):
        get_d4rl_datasets()["hopper-medium-v2"].create_env_factory(original=True)


@pytest.mark.skipif(not HAS_D4RL, reason="needs the d4rl package: see docs/simulators.md")
@pytest.mark.parametrize("name", ["hopper-medium-v2", "antmaze-umaze-v0", "maze2d-umaze-v1", "door-human-v1"])
def test_d4rl_package_is_seeded_and_reports_the_same_success(name):
    original, faithful = (
        get_d4rl_datasets()[name].create_env_factory(original=flag) for flag in (True, False)
    )
    assert restore_env_factory(original.describe()) == original
    with original.make() as original_env, faithful.make() as env:
        starts = [original_env.reset(seed=seed)[0].tolist() for seed in (0, 1, 0)]
        assert starts[1] != starts[0] == starts[2]
        env.reset(seed=0)
        infos = [instance.step(env.action_high)[4] for instance in (original_env, env)]
    assert infos[0].get("success") == infos[1].get("success")
