"""Which policy `export` writes. Each policy here outputs a constant, which identifies it."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from records import write_run
from support import get_small_flags

from antiexplore import Policy, train
from antiexplore.cli.main import main
from antiexplore.policy.graph import ACTION, SAMPLE, Graph
from antiexplore.storage.discovery import load_runs
from antiexplore.storage.evaluation_files import SelectionResult, write_selection


def save_constant_policy(path, action):
    graph = Graph.from_observation_size(1)
    graph.outputs = dict.fromkeys([ACTION, SAMPLE], graph.add_constant(action))
    Policy(graph, None).save(path)


def write_run_with_policies(directory, status=1, seed=0, **metadata):
    """The latest policy outputs 10 * seed + 2, and that of step 500 outputs 10 * seed + 1."""
    write_run(directory, status, seed, **metadata)
    save_constant_policy(directory / "policy.safetensors", 10 * seed + 2)
    save_constant_policy(directory / "policy-500.safetensors", 10 * seed + 1)
    return directory


def mark_selected(directory, policy_step, rank, step=1000, ranking_id="a"):
    write_selection(load_runs([directory])[0][0], SelectionResult(step, policy_step, rank, ranking_id))


@pytest.fixture
def export_action(tmp_path):
    def run_export(source, *flags):
        main(["export", str(source), "--out", str(tmp_path / "model.onnx"), *flags])
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        return session.run(None, {"observation": np.zeros((1, 1), np.float32)})[0].item()

    return run_export


@pytest.mark.parametrize("source", ["", "a"])
def test_unranked_run_exports_its_latest_policy(tmp_path, export_action, capsys, source):
    write_run_with_policies(tmp_path / "a")
    assert export_action(tmp_path / source) == 2
    assert "policy.safetensors (the latest policy" in capsys.readouterr().out


def test_directory_exports_its_highest_ranked_policy(tmp_path, export_action):
    for seed, (policy_step, rank) in enumerate([(1000, 2), (500, 1), (500, 4)]):
        mark_selected(write_run_with_policies(tmp_path / str(seed), seed=seed), policy_step, rank)
    assert [export_action(tmp_path / source) for source in ("", "0", "2")] == [11, 2, 21]


def test_policy_file_overrides_the_ranking(tmp_path, export_action):
    mark_selected(write_run_with_policies(tmp_path / "a"), 500, 1)
    assert export_action(tmp_path / "a" / "policy.safetensors") == 2


def test_policy_without_run_metadata_is_exported(tmp_path, export_action):
    save_constant_policy(tmp_path / "policy.safetensors", 7)
    assert export_action(tmp_path) == export_action(tmp_path / "policy.safetensors") == 7


@pytest.mark.parametrize("ranking_ids", [[], ["a"], ["a", "b"]])
def test_runs_without_a_common_ranking_are_rejected(tmp_path, export_action, ranking_ids):
    runs = [write_run_with_policies(tmp_path / str(seed), seed=seed) for seed in range(2)]
    for run, ranking_id in zip(runs, ranking_ids, strict=False):
        mark_selected(run, 1000, 1, ranking_id=ranking_id)
    with pytest.raises(SystemExit, match="holds 2 runs that have not been ranked together"):
        export_action(tmp_path)


def test_ranking_of_an_earlier_step_is_rejected(tmp_path, export_action):
    mark_selected(write_run_with_policies(tmp_path / "a"), 500, 1, step=500)
    with pytest.raises(SystemExit, match="ranked at step 500, but is now at step 1,000"):
        export_action(tmp_path)


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 1}', '{"format": 2}'])
def test_invalid_selection_file_is_rejected(tmp_path, export_action, content):
    (write_run_with_policies(tmp_path / "a") / "selection.json").write_text(content)
    with pytest.raises(SystemExit, match=r"selection\.json is corrupt or not in format 1"):
        export_action(tmp_path)


@pytest.mark.parametrize(
    ("source", "action"),
    [("", 2), ("a", 2), ("a/policy.safetensors", 2), ("a/policy-500.safetensors", 1), ("link", 2)],
)
def test_diverged_run_is_exported_only_on_request(tmp_path, export_action, source, action):
    run = write_run_with_policies(tmp_path / "a", "diverged", cause="critic_loss became NaN")
    (tmp_path / "link").symlink_to(run / "policy.safetensors")
    with pytest.raises(SystemExit, match="diverged: critic_loss became NaN"):
        export_action(tmp_path / source)
    assert not (tmp_path / "model.onnx").exists()
    assert export_action(tmp_path / source, "--allow-diverged") == action


def test_diverged_run_is_skipped_even_if_it_was_ranked_first(tmp_path, export_action, capsys):
    mark_selected(write_run_with_policies(tmp_path / "a", "diverged"), 500, 1)
    mark_selected(write_run_with_policies(tmp_path / "b", seed=1), 1000, 2)
    assert export_action(tmp_path) == 12
    assert "Skipped 1 of 2 runs" in capsys.readouterr().err


def test_unfinished_run_is_exported_with_a_warning(tmp_path, export_action, capsys):
    assert export_action(write_run_with_policies(tmp_path / "a", "running", step=600)) == 2
    assert "unfinished, at step 600 of 1,000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("a", "p.onnx", "Cannot read a policy"),
        ("missing", "p.onnx", "Cannot read"),
        ("a", "p", r"\.onnx file"),
    ],
)
def test_invalid_path_exits_with_a_message(tmp_path, source, out, message):
    (write_run(tmp_path / "a", 1) / "policy.safetensors").touch()
    with pytest.raises(SystemExit, match=message):
        main(["export", str(tmp_path / source), "--out", str(tmp_path / out)])


def test_model_has_the_column_names_of_the_corrected_table(tmp_path):
    rng, table, model = np.random.default_rng(0), tmp_path / "table.csv", tmp_path / "model.onnx"
    values = np.column_stack([rng.random((200, 4)), np.arange(200) // 20])
    flags = get_small_flags("bc") | {"steps": 2, "out": tmp_path / "runs"}
    for names in (["obs_level", "obs_temp"], ["obs_temp", "obs_level"]):
        pd.DataFrame(values, columns=[*names, "action", "reward", "episode"]).to_csv(table, index=False)
        [run] = train("bc", dataset=table, **flags)
        main(["export", str(run), "--out", str(model)])
        metadata = onnxruntime.InferenceSession(model).get_modelmeta().custom_metadata_map
        assert json.loads(metadata["observation_columns"]) == names


def test_ranking_survives_moving_the_directory(tmp_path, export_action):
    mark_selected(write_run_with_policies(tmp_path / "old" / "a"), 500, 1)
    assert export_action(shutil.move(tmp_path / "old", tmp_path / "new")) == 1
