"""What a run's identity covers besides code, and what its metadata records."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.registration import EnvSpec
from support import read_run_metadata

from antiexplore import Policy, load_dataset
from antiexplore.runs.run import Run

PLANT_SOURCE = """from gymnasium.envs.classic_control import PendulumEnv
def make_plant(): return PendulumEnv(g={})"""


def edit_metadata(path, removed_keys=(), **changes):
    metadata = {key: value for key, value in read_run_metadata(path).items() if key not in removed_keys}
    (path / "run.json").write_text(json.dumps(metadata | changes))


def write_table(arrays, observation_names):
    columns = dict(zip(observation_names, arrays["observations"].T, strict=True))
    columns |= {
        "action": arrays["actions"][:, 0],
        "reward": arrays["rewards"],
        "episode": np.arange(40) // 10,
    }
    pd.DataFrame(columns).to_csv("log.csv", index=False)


def test_episode_boundaries_are_part_of_the_identity(arrays, plan_grid):
    longer_episodes = arrays | {"timeouts": np.arange(40) % 20 == 19}
    [first], [second] = (
        plan_grid("bc", dataset=load_dataset(data, "none")) for data in (arrays, longer_episodes)
    )
    assert first.key.find_differences(second.key) == {"data_structure_hash"}


@pytest.mark.parametrize("removed_keys", [(), ("data_structure_hash",)], ids=["format 3", "format 2"])
def test_renamed_columns_make_a_new_run_whose_policy_has_the_new_names(arrays, train_run, removed_keys):
    write_table(arrays, ["obs_level", "obs_temp"])
    first_path = train_run("bc", dataset="log.csv").rename("runs/bc-seed0-renamed")
    edit_metadata(first_path, removed_keys)
    assert train_run("bc", dataset="log.csv") == first_path
    write_table(arrays, ["obs_temp", "obs_level"])
    assert Policy.load(train_run("bc", dataset="log.csv")).columns["observation"] == ["obs_temp", "obs_level"]


def test_renamed_data_file_keeps_its_run(arrays, plan_path):
    for name in ("first.npz", "second.npz"):
        np.savez(name, **arrays)
    assert plan_path("bc", dataset="first.npz") == plan_path("bc", dataset="second.npz")


def test_edited_environment_makes_a_new_run(monkeypatch, plan_path):
    monkeypatch.setitem(gymnasium.registry, "Plant-v0", EnvSpec("Plant-v0", "plant:make_plant"))
    paths = []
    for source in (PLANT_SOURCE.format(9), PLANT_SOURCE.format(9) + "  # comment", PLANT_SOURCE.format(8)):
        Path("plant.py").write_text(source)
        paths.append(plan_path("sac_n", dataset="", mode="online", env="Plant-v0"))
    assert paths[0] == paths[1] != paths[2]


def test_new_version_of_the_environments_package_makes_a_new_run(monkeypatch, plan_grid):
    site = Path("site-packages")
    (distribution := site / "vendor_plant-1.dist-info").mkdir(parents=True)
    (distribution / "top_level.txt").write_text("vendor_plant")
    (site / "vendor_plant.py").write_text(PLANT_SOURCE.format(9))
    monkeypatch.syspath_prepend(site.resolve())
    monkeypatch.setitem(gymnasium.registry, "Plant-v0", EnvSpec("Plant-v0", "vendor_plant:make_plant"))
    runs = []
    for version in ("1.0", "1.1"):
        (distribution / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: vendor-plant\nVersion: {version}\n"
        )
        importlib.invalidate_caches()
        runs += plan_grid("sac_n", dataset="", mode="online", env="Plant-v0")
    assert runs[1].static_metadata["simulator_packages"] == {"vendor-plant": "1.1"}
    assert runs[0].key.find_differences(runs[1].key) == {"simulator_packages"}


def test_metadata_holds_the_load_report(arrays, train_run):
    write_table(arrays, ["obs_level", "obs_temp"])
    report = read_run_metadata(train_run("bc", dataset="log.csv"))["load_report"]
    assert report == load_dataset("log.csv").load_report.to_dict()
    assert report["columns"]["observations"] == ["obs_level", "obs_temp"]


def test_run_is_found_in_a_directory_with_another_suffix(train_run, plan_path):
    assert train_run("bc").rename("runs/bc-seed0-moved") == plan_path("bc")


def test_damaged_neighbor_does_not_block_the_lookup(train_run, plan_path):
    path = train_run("bc").rename("runs/bc-seed0-moved")
    Path("runs/bc-seed0-damaged").mkdir()
    Path("runs/bc-seed0-damaged/run.json").write_text("{")
    assert plan_path("bc") == path


@pytest.mark.parametrize(
    ("changed_field", "subject"),
    [
        ("algorithm_hash", "The code"),
        ("data_structure_hash", "The data"),
        ("simulator_hash", "The environment"),
    ],
)
def test_restart_names_what_has_changed(train_run, plan_grid, changed_field, subject):
    path = train_run("bc").rename("runs/bc-seed0-stopped")
    edit_metadata(path, status="running", **{changed_field: "other"})
    [run] = plan_grid("bc")
    assert run.explain_restart() == f"{subject} has changed since {path}, so this is a new run."
    assert Run(run.algorithm, run.dataset, replace(run.config, batch_size=4)).explain_restart() is None
