"""Algorithms on image observations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import CameraEnv, read_metric_rows, read_run_metadata, read_run_outputs

from antiexplore import Policy, load_dataset, nets, select, train
from antiexplore.data.collection.replay_export import export_replay_buffer
from antiexplore.engine.policy_tracer import trace_policy
from antiexplore.policy.graph import ACTION
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.loop import create_learner
from antiexplore.utils.errors import UserError
from antiexplore.utils.frame_store import Image

TINY_FLAGS = {"hidden_dim": 8, "batch_size": 8, "eval_episodes": 1, "device": "cpu", "precision": "float32"}
MAZE_FLAGS = TINY_FLAGS | {"mode": "online", "random_steps": 5, "env": "antiexplore/PixelMaze_TV-v0"}
MAZE_FLAGS |= {"log_every": 40, "eval_every": 80, "steps_per_update": 4}


def make_camera_dataset():
    """A light is on the left or on the right, and an action toward it is rewarded."""
    rng = np.random.default_rng(0)
    sides = rng.integers(2, size=400)
    actions = np.where(rng.random(400) < 0.8, sides - 0.5, 0.5 - sides)
    arrays = {"observations": CameraEnv.VIEWS[sides], "actions": actions, "rewards": actions * (sides - 0.5)}
    return arrays | {"terminals": np.ones(400, bool)}


@given(st.sampled_from([(2, 2), (5, 6, 3), (2, 17, 20), (2, 36, 40, 2)]), st.integers(1, 3))
def test_vectorized_and_exported_convolutions_match_conv2d(shape, run_count):
    image, generator = Image(shape), torch.Generator().manual_seed(0)
    net = nets.Convolutions(nets.Runs(range(run_count)), image)
    pixels = torch.randint(256, (run_count, 3, image.size), generator=generator, dtype=torch.uint8)
    x = pixels[-1].view(3, *image.axes).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
    for weight, bias, (_, _, stride) in zip(net.weights, net.biases, net._layer_specs, strict=True):
        x = F.conv2d(x, weight[-1].permute(0, 3, 1, 2), bias[-1], stride).relu()
    expected = x.permute(0, 2, 3, 1).flatten(1).detach()
    torch.testing.assert_close(net(pixels)[-1], expected)
    last_run_net = nets.Convolutions(nets.Runs([run_count - 1]), image)
    graph, _ = trace_policy({ACTION: lambda state, noise: last_run_net(state)}, image.size)
    exported_output = graph.compute_output(ACTION, pixels[-1].float().numpy(), None)
    np.testing.assert_allclose(exported_output, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["bc", "td3_bc", "iql"])
def test_algorithm_without_an_encoder_learns_from_images(algorithm, tmp_path):
    flags = {"steps": 150, "batch_size": 32, "hidden_dim": 16, "actor_learning_rate": 0.003, "seed": range(3)}
    directories = train(algorithm, dataset=make_camera_dataset(), out=tmp_path, **TINY_FLAGS | flags)
    left, right = np.median([Policy.load(directory)(CameraEnv.VIEWS)[:, 0] for directory in directories], 0)
    assert left < -0.1
    assert right > 0.1


def test_select_rejects_image_datasets(tmp_path):
    directories = train("bc", dataset=make_camera_dataset(), steps=2, out=tmp_path, **TINY_FLAGS)
    with pytest.raises(UserError, match="image"):
        select(directories, make_camera_dataset())


@pytest.mark.slow
def test_atari_run_resumes_exactly_from_deduplicated_frames(tmp_path):
    pytest.importorskip("ale_py")
    flags = {"mode": "online", "env": "ALE/Pong-v5", "random_steps": 5, "batch_size": 2, "buffer_size": 20}
    [run] = plan_runs(Algorithm.load("dqn"), None, TINY_FLAGS | flags | {"steps": 40, "out": tmp_path})
    run.directory.path.mkdir()
    uninterrupted = create_learner([run])
    uninterrupted.advance(25)
    run.directory.append_transitions(uninterrupted.data_source.take_collected_data()[0].steps)
    run.directory.write_checkpoint(25, uninterrupted.get_states()[0])
    assert (run.directory.path / "frames.bin").stat().st_size == 26 * 84 * 84
    resumed = create_learner([run], 25)
    for learner in (uninterrupted, resumed):
        learner.advance(15)
    np.testing.assert_equal(resumed.get_states(), uninterrupted.get_states())


@pytest.fixture
def maze_run(tmp_path):
    [directory] = train("dqn", steps=120, out=tmp_path / "uninterrupted", **MAZE_FLAGS)
    return directory


@pytest.mark.slow
@pytest.mark.processes
def test_image_run_resumes_exactly_after_a_partial_write(maze_run, tmp_path):
    [shorter] = train("dqn", steps=80, out=tmp_path / "resumed", **MAZE_FLAGS)
    with (shorter / "frames.bin").open("ab") as file:
        file.write(b"partial frame")
    [resumed] = train("dqn", steps=120, out=tmp_path / "resumed", **MAZE_FLAGS)
    assert read_run_outputs(resumed) == read_run_outputs(maze_run)
    assert (resumed / "frames.bin").read_bytes() == (maze_run / "frames.bin").read_bytes()


@pytest.mark.slow
def test_pixel_maze_run_records_exploration_metrics(maze_run):
    metadata = read_run_metadata(maze_run)
    assert 0 < metadata["coverage"] < 1
    assert 0 < metadata["tv_share"] <= 1


def test_exported_replay_buffer_has_the_collected_frames(maze_run, tmp_path):
    data = load_dataset(export_replay_buffer(maze_run, str(tmp_path / "replay.hdf5"))).transitions
    frames = np.fromfile(maze_run / "frames.bin", np.uint8).reshape(-1, 363)
    final_frame_indices = [50, 101, 122]
    expected = np.delete(frames, final_frame_indices, 0)
    np.testing.assert_array_equal(data.get_observations(np.arange(120)), expected)


@pytest.mark.slow
def test_exported_replay_buffer_prefills_an_online_run(maze_run, tmp_path):
    path = export_replay_buffer(maze_run, str(tmp_path / "replay.hdf5"))
    [directory] = train(
        "dqn", dataset=path, mode="online", random_steps=5, steps=9, out=tmp_path, **TINY_FLAGS
    )
    assert read_metric_rows(directory)[-1]["q_loss"]


@pytest.mark.slow
def test_onnx_model_matches_an_image_policy(maze_run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from antiexplore.policy.onnx import export_onnx

    path = export_replay_buffer(maze_run, str(tmp_path / "replay.hdf5"))
    policy = Policy.load(*train("bc", dataset=path, steps=3, out=tmp_path, **TINY_FLAGS))
    export_onnx(policy, tmp_path / "policy.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(30, 363)).astype(np.float32)
    [actions] = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": pixels})
    assert (actions == policy(pixels.reshape(30, 11, 11, 3))).mean() > 0.9
