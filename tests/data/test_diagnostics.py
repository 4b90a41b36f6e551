import json

import numpy as np
import pytest
from dataset_helpers import NEXT, PENDULUM, collect_random_arrays, drop_keys, make_pendulum_arrays

from antiexplore.data.diagnostics import compute_replay_errors, plot_dataset, summarize_dataset
from antiexplore.data.loading import validate_source
from antiexplore.utils.errors import UserError


def test_summary_gives_counts_and_ranges_in_source_units():
    arrays = drop_keys(make_pendulum_arrays(has_terminal=True), NEXT)
    _, summary = summarize_dataset(validate_source(arrays, PENDULUM))
    assert json.loads(json.dumps(summary)) == summary
    counts = [summary[key] for key in ("rows", "transitions", "episodes", "terminals", "timeouts")]
    assert counts == [720, 717, 4, 1, 3]
    assert summary["ranges"]["actions"] == [arrays["actions"].min(), arrays["actions"].max()]
    assert summary["dropped_rows"][0].startswith("3 last rows")


@pytest.fixture
def image_source(arrays):
    images = {"observations": np.full((12, 11, 11, 3), 7, "B"), "actions": np.arange(12) % 2}
    return validate_source(drop_keys(arrays, NEXT) | images)


def test_summary_describes_images_and_discrete_actions(image_source):
    _, summary = summarize_dataset(image_source)
    assert (summary["image"], summary["different_frames"]) == ("11 × 11 × 3", 2)
    assert summary["action_shares"] == {"0": 0.6, "1": 0.4}


def test_plot_of_discrete_actions_is_saved(image_source, tmp_path):
    plot_dataset(image_source.build_dataset(), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_replay_finds_the_corrupted_row():
    arrays = collect_random_arrays("InvertedPendulum-v5")
    corrupted = arrays | {NEXT: arrays[NEXT] + (np.arange(1000) == 7)[:, None]}
    report = compute_replay_errors(corrupted, "InvertedPendulum-v5")
    assert (report["worst_row"], report["max_error"]) == (7, pytest.approx(1, abs=1e-4))
    assert report["median_error"] < 1e-4


def test_replay_needs_a_mujoco_environment(arrays):
    with pytest.raises(UserError, match="Replay needs a MuJoCo environment"):
        compute_replay_errors(arrays, PENDULUM)
