import json
import shutil
import subprocess
import sys

import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest
from records import get_csv_rows
from support import get_small_flags, read_run_metadata

from antiexplore.cli.main import main
from antiexplore.data.loading import load_dataset
from antiexplore.evaluation.evaluator import Evaluator, run_episodes
from antiexplore.policy.graph import build_mlp_graph
from antiexplore.training.train import train


@pytest.fixture
def pendulum():
    """The environment, a policy that balances the pole, and one that outputs 0."""
    dataset = load_dataset("pendulum")
    gains = np.array([[0, 0], [1, 0], [0, 0], [0.1, 0]], dtype=np.float32)
    policies = [dataset.create_policy(build_mlp_graph([scale * gains], [np.zeros(2)])) for scale in (1, 0)]
    return dataset.simulator, *policies


def evaluate_policies(env_factory, policies, seeds, worker_count=1):
    with Evaluator(env_factory, 5, worker_count) as evaluator:
        return evaluator.evaluate_policies(policies, seeds)


def test_result_depends_on_the_policy_and_the_seed(pendulum):
    env_factory, balancing, idle = pendulum
    results = evaluate_policies(env_factory, [balancing, idle, idle], [0, 0, 1])
    assert results[0]["return"] > results[1]["return"] != results[2]["return"]


def test_result_summarizes_the_episode_returns(pendulum):
    env_factory, _, idle = pendulum
    seeds = np.random.SeedSequence(1).generate_state(5)
    returns = [episode_return for episode_return, _ in run_episodes(env_factory, idle, seeds)]
    expected = {"return": np.mean(returns), "return_std": np.std(returns), "score": None, "success": None}
    assert evaluate_policies(env_factory, [idle], [1])[0] == pytest.approx(expected | {"episodes": 5})


@pytest.mark.slow
@pytest.mark.processes
def test_result_does_not_depend_on_the_worker_count(pendulum):
    env_factory, balancing, idle = pendulum
    arguments = env_factory, [balancing, idle, idle], [0, 0, 1]
    assert evaluate_policies(*arguments, worker_count=4) == evaluate_policies(*arguments, worker_count=1)


@pytest.mark.slow
def test_worker_module_does_not_import_torch():
    code = "import sys, antiexplore.evaluation.evaluator; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def run(tmp_path):
    return train("bc", out=tmp_path / "trained", steps=5, eval_episodes=3, seed=4, **get_small_flags("bc"))[0]


def evaluate_as_json(capsys, *arguments):
    capsys.readouterr()
    main(["evaluate", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_evaluate_command_reproduces_the_runs_last_evaluation(run, capsys):
    recorded_return = read_run_metadata(run)["return"]
    assert evaluate_as_json(capsys, run)["return"] == recorded_return
    assert evaluate_as_json(capsys, run, "--seed", 1, "--episodes", 20)["return"] != recorded_return
    main(["evaluate", str(run)])
    assert f"{recorded_return:.2f}" in capsys.readouterr().out


@pytest.mark.slow
def test_table_of_json_lines_separates_different_evaluations(run, tmp_path, capsys):
    variants = {
        "default": [],
        "episodes": ["--episodes", 5],
        "seed": ["--seed", 1],
        "env": ["--env", "InvertedPendulum-v4"],
    }
    lines = {name: evaluate_as_json(capsys, run, *flags) for name, flags in variants.items()}
    (tmp_path / "lines.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines.values()))
    table = {
        (row["simulator"], row["episodes"], row["settings"]): (float(row["return"]), row["seeds"])
        for row in get_csv_rows([tmp_path / "lines.jsonl", run])
    }
    assert table == {
        ("InvertedPendulum-v5", "3", ""): (read_run_metadata(run)["return"], "1"),
        ("InvertedPendulum-v5", "5", ""): (lines["episodes"]["return"], "1"),
        ("InvertedPendulum-v5", "3", "evaluation_seed=1"): (lines["seed"]["return"], "1"),
        ("InvertedPendulum-v4", "3", ""): (lines["env"]["return"], "1"),
    }


def test_diverged_or_corrupt_run_does_not_stop_the_others(run, tmp_path, capsys):
    runs = tmp_path / "runs"
    shutil.copytree(run, runs / "valid")
    for name, changes in {"diverged": {"status": "diverged", "seed": 5}, "corrupt": {"config": {}}}.items():
        (runs / name).mkdir()
        (runs / name / "run.json").write_text(json.dumps(read_run_metadata(run) | changes))
    main(["evaluate", str(runs), "--episodes", "1", "--json"])
    output = capsys.readouterr()
    assert "corrupt/run.json is damaged" in output.err
    (tmp_path / "lines.jsonl").write_text(output.out)
    [row] = get_csv_rows(tmp_path / "lines.jsonl")
    assert (row["seeds"], row["diverged"], row["episodes"]) == ("2", "1", "1")


def test_env_of_other_sizes_is_rejected(run):
    with pytest.raises(SystemExit, match=r"sizes .*\(4, 1\)"):
        main(["evaluate", str(run), "--env", "hopper-medium-v2"])


@pytest.mark.slow
def test_video_plays_the_episode_in_real_time(run, tmp_path, capsys):
    pytest.importorskip("imageio_ffmpeg")

    class StepCounterEnv(gymnasium.Env):
        """The brightness of a frame is 10 times the step."""

        metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012
        observation_space, action_space = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Box(-3, 3, (1,))

        def __init__(self, render_mode=None):
            self.render_mode = render_mode

        def reset(self, seed=None, options=None):
            self.step_count = 0
            return np.zeros(4), {}

        def step(self, action):
            self.step_count += 1
            return np.zeros(4), 1.0, self.step_count == 20, False, {}

        def render(self):
            return np.full((16, 16, 3), 10 * self.step_count, np.uint8)

    gymnasium.register("StepCounter-v0", StepCounterEnv)
    video = tmp_path / "episode.mp4"
    assert evaluate_as_json(capsys, run, "--env", "StepCounter-v0", "--video", video)["return"] == 20
    assert [frame.mean() for frame in imageio.mimread(video)] == pytest.approx(range(10, 200, 20), abs=4)
