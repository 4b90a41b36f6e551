"""The names of algorithms, their versions, and the hyperparameters in row labels."""

import pytest
from records import get_cells_by_settings, get_csv_rows, get_table_cells
from support import ROOT

from antiexplore.reporting.labels import DISPLAY_NAMES, shorten_dataset_names
from antiexplore.reporting.tables import score_table
from antiexplore.storage.migrations import RELEASED_ALGORITHM_HASHES
from antiexplore.utils.errors import UserError

AUTO_SETTINGS = {"beta": "auto", "units": "standard"}


def get_algorithm_cells(runs):
    [row] = get_table_cells(runs)
    return {name: cell for name, cell in row.items() if name not in ("dataset", "data")}


def test_every_shipped_algorithm_has_a_display_name():
    assert {path.stem for path in (ROOT / "algorithms").glob("[a-z]*.py")} <= DISPLAY_NAMES.keys()


def test_edited_file_with_a_shipped_name_keeps_its_file_name(write_runs):
    runs = write_runs([10], format=3, variables_hash="vvvvvvv", algorithm_version=None)
    assert get_algorithm_cells(runs) == {"sac_rnd": "10.0 (1)"}


def test_user_algorithm_keeps_its_file_name(write_runs):
    for algorithm in ("td3_bc", "my_rnd", "iql", "IQL"):
        runs = write_runs([1], algorithm)
    assert list(get_algorithm_cells(runs)) == ["IQL", "iql", "my_rnd", "TD3+BC"]
    assert [row["algorithm"] for row in get_csv_rows(runs)] == ["IQL", "iql", "my_rnd", "td3_bc"]


@pytest.fixture
def set_current_versions(monkeypatch):
    return lambda **versions: monkeypatch.setattr(
        "antiexplore.reporting.labels.read_algorithm_versions", lambda: versions
    )


def test_earlier_version_is_labeled_even_if_it_is_alone(write_runs, set_current_versions):
    set_current_versions(sac_rnd_auto=2)
    runs = write_runs([10], "sac_rnd_auto", format=3, algorithm_version=1)
    assert get_algorithm_cells(runs) == {"SAC-RND auto@v1": "10.0 (1)"}
    write_runs([20], "sac_rnd_auto", format=3, algorithm_version=2, algorithm_hash="bbbbbbb")
    assert get_algorithm_cells(runs) == {"SAC-RND auto@v1": "10.0 (1)", "SAC-RND auto@v2": "20.0 (1)"}
    assert "Ours is SAC-RND auto@v2" in score_table(runs, methods="sac_rnd_auto@v2 as Ours")
    with pytest.raises(UserError, match="to several methods"):
        score_table(runs, methods="sac_rnd_auto as Ours")


def test_own_scheme_is_labeled_by_its_shortest_distinct_name(write_runs):
    runs = write_runs([1], settings={"prior": "mine:Hyper@0123456789ab"})
    assert list(get_cells_by_settings(runs)) == ["prior=Hyper"]
    write_runs([2], settings={"prior": "mine:Hyper@ba9876543210"})
    write_runs([3], settings={"prior": "mine:Gate@0123456789ab"})
    write_runs([4], settings={"prior": "other:Gate@0123456789ab"})
    assert set(get_cells_by_settings(runs)) == {
        f"prior={name}" for name in ("Hyper@012345", "Hyper@ba9876", "mine:Gate", "other:Gate")
    }
    assert get_table_cells(runs, methods="prior=mine:Gate as Ours")[0]["Ours"] == "3.0 (1)"


@pytest.mark.parametrize(
    ("dataset", "preset", "expected"),
    [
        ("hopper-medium-v2", "hopper-medium-v2", "hopper-medium"),
        ("hopper-medium-v0", "hopper-medium-v0", "hopper-medium-v0"),
        ("pen-human-v1", "pen-human-v1", "pen-human"),
        ("hopper-medium-v2-regenerated.hdf5", "hopper-medium-v2", "hopper-medium (regen.)"),
        ("hopper-regenerated.hdf5@3f2a1c", "hopper-medium-v2", "hopper-medium@3f2a1c (regen.)"),
        ("hopper-medium-v2-regenerated.hdf5", "hopper-expert-v2", "hopper-medium-v2-regenerated.hdf5"),
        ("hopper-medium-v2.hdf5", "hopper-medium-v2", "hopper-medium-v2.hdf5"),
        ("hopper-medium-v2 (unverified)", "hopper-medium-v2", "hopper-medium-v2 (unverified)"),
    ],
)
def test_only_d4rl_data_gets_a_plain_d4rl_name(dataset, preset, expected):
    assert shorten_dataset_names({dataset: preset}) == {dataset: expected}


def test_datasets_with_the_same_short_name_keep_their_full_names():
    presets = dict.fromkeys(["a-regenerated.hdf5", "b-regenerated.hdf5"], "hopper-medium-v2")
    assert list(shorten_dataset_names(presets).values()) == list(presets)


def test_released_auto_run_pools_with_sac_rnd_auto(write_runs, set_current_versions):
    set_current_versions(sac_rnd_auto=1)
    released = {"algorithm_hash": RELEASED_ALGORITHM_HASHES["sac_rnd"], "settings": AUTO_SETTINGS}
    write_runs([10], format=2, **released)
    runs = write_runs(
        [20], "sac_rnd_auto", first_seed=1, format=3, algorithm_version=1, changed=[], **released
    )
    assert get_algorithm_cells(runs) == {"SAC-RND auto": "15.0 ± 7.1 (2)"}


def test_auto_run_of_user_copy_is_a_separate_method(write_runs):
    write_runs([10], "my_rnd", settings=AUTO_SETTINGS)
    runs = write_runs([20], "my_rnd", settings={"beta": 1})
    assert get_algorithm_cells(runs) == {"my_rnd": "20.0 (1)", "my_rnd auto": "10.0 (1)"}


def test_algorithm_versions_are_labeled_by_number_or_else_by_hash(write_runs):
    for seed, (code_hash, version) in enumerate(
        [("aaaaaaa", 1), ("bbbbbbb", 2), ("ccccccc", 2), ("ddddddd", None)]
    ):
        runs = write_runs(
            [seed], "bc", first_seed=seed, format=3, algorithm_hash=code_hash, algorithm_version=version
        )
    assert get_algorithm_cells(runs) == {
        "BC@v1": "0.0 (1)",
        "BC@bbbbbb": "1.0 (1)",
        "BC@cccccc": "2.0 (1)",
        "BC@dddddd": "3.0 (1)",
    }


def test_hyperparameter_rows_are_in_numeric_order(write_runs):
    for beta in (25.0, 0.3, 5.0):
        runs = write_runs([beta], settings={"beta": beta})
    assert list(get_cells_by_settings(runs)) == ["beta=0.3", "beta=5", "beta=25"]


def test_preset_is_one_method_across_datasets(write_runs):
    write_runs([1], settings={"prior": "concat", "beta": 25}, changed=["prior"])
    write_runs([2], settings={"prior": "film", "beta": 25}, changed=[])
    runs = write_runs([4], dataset="walker2d-medium-v2", settings={"prior": "film", "beta": 8}, changed=[])
    assert [(row["settings"], row["SAC-RND"]) for row in get_table_cells(runs)][:4] == [
        ("", "2.0 (1)"),
        ("prior=concat", "1.0 (1)"),
        ("", "4.0 (1)"),
        ("", "3.0"),
    ]


def test_ablation_is_labeled_by_its_override(write_runs):
    preset = {"prior": "film", "predictor": "bilinear"}
    for override in ({}, {"prior": "gated"}, {"predictor": "gated"}):
        runs = write_runs([1], settings=preset | override, changed=list(override))
    assert list(get_cells_by_settings(runs)) == ["", "predictor=gated", "prior=gated"]


def test_fine_tuned_runs_are_labeled_by_their_offline_runs(write_runs):
    for seed, beta in enumerate([1, 2]):
        runs = write_runs([beta], first_seed=seed, parent={"settings": {"beta": beta, "gamma": 0.9}})
    assert get_cells_by_settings(runs) == {"offline_beta=1": "1.0 (1)", "offline_beta=2": "2.0 (1)"}
