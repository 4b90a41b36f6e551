"""How `train` maps options to runs and populations, and what it rejects."""

import json

import numpy as np
import pandas as pd
import pytest
from support import get_small_flags, read_metric_rows, read_run_metadata

from antiexplore import Policy, load_dataset, score_table, train
from antiexplore.cli.main import main
from antiexplore.storage.run_directory import RunDirectory
from antiexplore.utils.errors import UserError


@pytest.mark.slow
def test_equivalent_options_share_a_run_directory(train_offline):
    flags = {"algorithm": "sac_rnd", "steps": 1}
    runs = train_offline(**flags)
    for equivalent in ({"log_every": 1}, {"device": "auto"}, {"beta": "auto"}):
        assert train_offline(**flags | equivalent) == runs
    assert train_offline(actor_beta=1, critic_beta=1, **flags) == train_offline(beta=1, **flags) != runs


@pytest.mark.slow
def test_options_that_change_the_result_get_separate_run_directories(train_offline, arrays):
    other_data = arrays | {"rewards": arrays["rewards"] + 1}
    variants = [{}, {"steps": 2}, {"seed": 1}, {"precision": "float32"}, {"dataset": other_data}]
    assert len({train_offline(**{"steps": 1} | flags)[0] for flags in variants}) == len(variants)


def test_finished_run_is_not_modified(train_offline):
    [run] = train_offline()
    modification_times = {path: path.stat().st_mtime_ns for path in run.iterdir()}
    assert train_offline() == [run] != train_offline(steps=30)
    assert {path: path.stat().st_mtime_ns for path in run.iterdir()} == modification_times


@pytest.mark.slow
def test_options_that_change_shapes_split_the_population(train_offline):
    runs = train_offline(algorithm="sac_rnd", steps=1, seed=[0, 1], beta=[1, 2], prior=["gated", "film_last"])
    assert [read_run_metadata(run)["population"] for run in runs] == [4] * 8


@pytest.mark.slow
def test_auto_precision_depends_on_each_runs_horizon(train_offline, monkeypatch):
    monkeypatch.setattr("antiexplore.engine.devices.has_bfloat16", lambda device: True)
    explicit = train_offline(algorithm="sac_n", steps=1, gamma=0.999, precision="float32")
    runs = train_offline(algorithm="sac_n", steps=1, gamma=[0.99, 0.995, 0.996, 0.999, 1])
    assert [read_run_metadata(run)["precision"] for run in runs] == ["bfloat16"] * 2 + ["float32"] * 3
    assert runs[3:4] == explicit


def test_other_episode_count_reevaluates_and_keeps_the_earlier_result(tmp_path, monkeypatch):
    flags = {"out": tmp_path, "steps": 2, **get_small_flags("bc")}
    [run] = train("bc", eval_episodes=2, **flags)
    metadata, rows = read_run_metadata(run), read_metric_rows(run)
    assert train("bc", eval_episodes=30, **flags) == [run]
    [reference] = train("bc", eval_episodes=30, **flags | {"out": tmp_path / "reference"})
    assert read_run_metadata(run)["return"] == read_run_metadata(reference)["return"]
    assert "30 episodes" in score_table(run)
    monkeypatch.setattr("antiexplore.evaluation.evaluator.Evaluator.evaluate_policies", None)
    train("bc", eval_episodes=2, **flags)
    assert read_run_metadata(run).items() >= metadata.items()
    assert read_metric_rows(run) == rows


def test_loaded_dataset_and_list_of_data_frames_give_the_same_run(train_offline):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((60, 3)), columns=["obs_0", "action_0", "reward"])
    frame["episode"] = frame.index // 20
    runs = train_offline(dataset=[episode for _, episode in frame.groupby("episode")], steps=1)
    assert train_offline(dataset=load_dataset(frame), steps=1) == runs
    with pytest.raises(UserError, match="load_dataset"):
        train_offline(dataset=load_dataset(frame), env="Pendulum-v1")


def test_all_zero_rewards_are_rejected_unless_the_algorithm_ignores_rewards(train_offline, arrays):
    dataset = arrays | {"rewards": np.zeros(200)}
    with pytest.raises(UserError, match="Every reward in arrays is 0"):
        train_offline(algorithm="sac_rnd", dataset=dataset)
    assert read_run_metadata(*train_offline(dataset=dataset, steps=1))["status"] == "finished"


def test_locked_run_is_rejected(train_offline):
    [run] = train_offline(steps=1)
    (run / "run.json").unlink()
    with RunDirectory(run).acquire_lock(), pytest.raises(UserError, match="Another process"):
        train_offline(steps=1)


def test_run_in_a_newer_format_is_rejected_and_preserved(train_offline):
    [run] = train_offline(steps=1)
    (run / "run.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        train_offline(steps=1)
    assert (run / "checkpoint-1.safetensors").exists()


@pytest.mark.slow
def test_loading_a_run_directory_executes_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "payload.py").write_text("open('executed', 'w')")
    [run] = train("sac_rnd", steps=2, eval_episodes=1, **get_small_flags("sac_rnd"))
    metadata = read_run_metadata(run)
    metadata["config"]["env"] = "payload:InvertedPendulum-v5"
    (run / "run.json").write_text(json.dumps(metadata | {"algorithm": "payload.py"}))
    train("sac_rnd", mode="online", load_model=run, steps=2, eval_episodes=1)
    main(["table"])
    metadata["simulator"]["name"] = "payload:InvertedPendulum-v5"
    (run / "run.json").write_text(json.dumps(metadata))
    with pytest.raises(SystemExit, match="Unknown environment"):
        main(["evaluate", str(run)])
    (run / "policy.safetensors").write_bytes(b"cbuiltins\nopen\n(S'executed'\nS'w'\ntR.")  # a pickle
    with pytest.raises(SystemExit, match="Cannot read a policy"):
        main(["evaluate", str(run)])
    assert not (tmp_path / "executed").exists()


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["d4rl/hopper_medium-v2.hdf5", "D4RL/door/human-v2"])
def test_sac_rnd_trains_compiled_on_real_files(real_data, tmp_path, monkeypatch, capsys, dataset):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    source = real_data / dataset if dataset.endswith(".hdf5") else dataset
    flags = get_small_flags("sac_rnd") | {"dataset": source, "steps": 40, "log_every": 20, "eval_episodes": 1}
    flags |= {"device": "cpu", "precision": "float32"}
    [compiled] = train("sac_rnd", out=tmp_path / "compiled", compile="true", **flags)
    stderr = capsys.readouterr().err
    assert "Compiling" in stderr
    assert "uncompiled" not in stderr
    [eager] = train("sac_rnd", out=tmp_path / "eager", compile="false", **flags)
    metadata = read_run_metadata(compiled)
    assert (metadata["status"], metadata["cause"], metadata["step"]) == ("finished", None, 40)
    assert np.isfinite(metadata["score"])
    losses = [[float(row["critic_loss"]) for row in read_metric_rows(run)] for run in (compiled, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
    states = load_dataset(source).transitions.states[::50]
    np.testing.assert_allclose(Policy.load(compiled)(states), Policy.load(eager)(states), atol=1e-2)
