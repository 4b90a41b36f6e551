import importlib.metadata
from functools import partial
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from antiexplore.envs.env_hash import compute_env_hash
from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.lookup import create_env_factory

PENDULUM = "gymnasium.envs.classic_control:PendulumEnv"
SCRIPT = """import gymnasium
GRAVITY = {}
class Mine(gymnasium.Env):
    def step(self): return [GRAVITY for _ in "a"]
STEPS = {}"""


def hash_entry_point(entry_point, **kwargs):
    return compute_env_hash(EnvFactory(EnvSpec("Mine-v0", entry_point, kwargs=kwargs), "own"))


def test_hash_covers_arguments_and_the_files_that_they_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("robot.xml").write_text("1")
    hashes = [
        hash_entry_point(PENDULUM, **kwargs).hash for kwargs in ({"g": 1}, {"g": 2}, {"model": "robot.xml"})
    ]
    hashes += [hash_entry_point(partial(gymnasium.make, "Pendulum-v1", g=g)).hash for g in (1, 2)]
    Path("robot.xml").write_text("2")
    assert len({None, *hashes, hash_entry_point(PENDULUM, model="robot.xml").hash}) == 7
    assert hash_entry_point(PENDULUM, g=1).hash == hashes[0]


def test_hash_of_a_script_covers_only_what_the_env_references():
    def hash_script(gravity, steps):
        exec(SCRIPT.format(gravity, steps), script := {"__name__": "__main__"})
        return hash_entry_point(script["Mine"]).hash

    assert hash_script(9, 100) == hash_script(9, 200) != hash_script(8, 100)


@pytest.mark.parametrize(
    ("package", "env_id", "expected"),
    [
        ("gymnasium", "Hopper-v5", None),
        ("antiexplore", "antiexplore/Ant-v0", None),
        (
            "minatar",
            "MinAtar/Breakout-v1",
            "4e7a3096d2ffb812426f7f262a9cd86ffaeba1e8128ef0b63721b5b4e1bfd30e",
        ),
        (
            "ogbench",
            "pointmaze-medium-singletask-v0",
            "22e1fde82aaf4c987e8bf1427c90624cb6e55051256a20ed4d0bf4b472c2e1e8",
        ),
    ],
)
def test_hash_equals_the_one_in_runs_of_release_0_2(package, env_id, expected):
    pytest.importorskip(package)
    assert compute_env_hash(create_env_factory(env_id)).hash == expected


@pytest.mark.parametrize(
    ("package", "env_id", "expected"),
    [
        ("antiexplore", "antiexplore/Hopper-v0", []),
        ("gymnasium", "Pendulum-v1", []),
        ("gymnasium", "Hopper-v5", ["mujoco"]),
        ("gymnasium", "PointMaze_UMaze-v3", ["gymnasium-robotics", "mujoco"]),
        ("minigrid", "MiniGrid-Empty-5x5-v0", ["minigrid"]),
    ],
)
def test_packages_are_those_that_implement_the_env(package, env_id, expected):
    pytest.importorskip(package)
    packages = compute_env_hash(create_env_factory(env_id)).packages
    assert packages == {name: importlib.metadata.version(name) for name in expected}


@pytest.mark.parametrize(
    ("index", "user_source"),
    list(
        enumerate(
            [
                None,
                "from {package} import Arm\nclass create(Arm): pass",
                "from {package} import Arm\ndef create(): return Arm()",
                "import gymnasium, numpy, {package}\ndef create(): return gymnasium.make({package}.ENV_ID)",
            ]
        )
    ),
)
def test_packages_follow_an_upgrade_of_an_installed_env(tmp_path, monkeypatch, index, user_source):
    package, site_directory = f"robot_arms_{index}", tmp_path / "site-packages"
    (metadata_directory := site_directory / "arm_suite-1.0.dist-info").mkdir(parents=True)
    (metadata_directory / "top_level.txt").write_text(package)
    (site_directory / f"{package}.py").write_text(
        f"import gymnasium\nclass Arm(gymnasium.Env): pass\n"
        f"ENV_ID = 'Arm{index}-v0'\ngymnasium.register(ENV_ID, Arm)"
    )
    (tmp_path / f"my_arm_{index}.py").write_text((user_source or "").format(package=package))
    for directory in (site_directory, tmp_path):
        monkeypatch.syspath_prepend(directory)
    for version in ("1.0", "1.1"):
        (metadata_directory / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: arm_suite\nVersion: {version}"
        )
        env_hash = hash_entry_point(f"my_arm_{index}:create" if user_source else f"{package}:Arm")
        assert env_hash.packages == {"arm-suite": version}
