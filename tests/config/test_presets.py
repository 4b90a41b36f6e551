"""Grid expansion, the precedence of overrides, and the presets against the published hyperparameters."""

import csv

import pytest
from support import REFERENCE, make_algorithm_configs

from antiexplore.config.parsing import parse_overrides
from antiexplore.config.presets import (
    expand_grid,
    expand_sweep_flags,
    get_preset_overrides,
    make_config,
    merge_overrides,
    parse_known_overrides,
    read_presets,
)
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError

BUILTIN_DATASETS = {"pendulum", "swimmer"}


def make_preset_config(algorithm, dataset, *layers):
    config_class = Algorithm.load(algorithm).config_class
    preset = get_preset_overrides(config_class, algorithm, dataset)
    overrides = [parse_overrides(config_class, layer) for layer in layers]
    [values] = expand_grid(merge_overrides(config_class, [preset, *overrides]))
    return make_config(config_class, values)


def read_reference_rows(file_name):
    with (REFERENCE / file_name).open() as file:
        return list(csv.DictReader(file))


def test_comma_separated_lists_form_a_grid():
    configs = make_algorithm_configs("sac_rnd", beta="5,25", prior="concat_first, film_last")
    assert {(config.actor_beta, config.critic_beta, config.prior) for config in configs} == {
        (beta, beta, prior) for beta in (5, 25) for prior in ("concat_first", "film_last")
    }


def test_oversized_grid_is_rejected():
    with pytest.raises(UserError, match="at most 10,000"):
        make_algorithm_configs("sac_rnd", seed=range(1000), beta=range(1000))


def test_precedence_is_flag_then_file_then_preset_then_default(tmp_path):
    (tmp_path / "config.yaml").write_text("batch_size: 5\nhidden_dim: 6\n")
    [run] = plan_runs(Algorithm.load("sac_rnd"), tmp_path / "config.yaml", {"batch_size": "4"})
    config = run.config
    assert (config.batch_size, config.hidden_dim, config.beta, config.gamma) == (4, 6, 2, 0.99)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([], (None, 0.5, 0.01)),
        ([{"beta": 3}], (3, 3, 3)),
        ([{"beta": 3, "critic_beta": 4}], (None, 3, 4)),
        ([{"beta": 3}, {"actor_beta": 4}], (None, 4, 3)),
        ([{"actor_beta": 4}, {"beta": 3}], (3, 3, 3)),
        ([{"critic_beta": 0.5}], (0.5, 0.5, 0.5)),
    ],
)
def test_shorthand_overrides_its_targets_in_earlier_layers(layers, expected):
    config = make_preset_config("sac_rnd", "antmaze-large-diverse-v2", *layers)
    assert (config.beta, config.actor_beta, config.critic_beta) == expected


@pytest.mark.parametrize(
    ("algorithm", "values", "expected"),
    [
        ("sac_rnd", {"beta": "auto"}, {"beta": ["auto"]}),
        ("sac_drnd", {"beta": "auto", "rnd_hidden_dim": 8}, {}),
        ("sac_rnd_auto", {"beta": 2, "actor_beta": 3, "gamma": 0.5}, {"gamma": [0.5]}),
    ],
)
def test_preset_values_that_do_not_apply_are_skipped(algorithm, values, expected):
    assert parse_known_overrides(Algorithm.load(algorithm).config_class, values) == expected


def test_sweep_value_stays_a_string_if_a_stored_config_has_that_string():
    grid = expand_sweep_flags({"seed": "1e1", "variant": "1.10,2"}, [{"variant": "1.10"}])
    assert list(grid) == [{"seed": 10, "variant": "1.10"}, {"seed": 10, "variant": 2}]


@pytest.mark.parametrize(
    ("algorithm", "title"), [("sac_rnd", "SAC-RND"), ("sac_n", "SAC-N"), ("edac", "EDAC")]
)
def test_sac_presets_match_the_published_hyperparameters(algorithm, title):
    rows = [row for row in read_reference_rows("hyperparameters.csv") if row["algorithm"] == title]
    presets = read_presets(algorithm)
    assert presets.keys() == {row["dataset"] for row in rows} | BUILTIN_DATASETS
    option_names = {"actor_lr": "actor_learning_rate", "train_steps": "steps"}
    for row in rows:
        config = make_preset_config(algorithm, row["dataset"])
        assert presets[row["dataset"]].keys() <= vars(config).keys()
        for column in row.keys() - {"algorithm", "dataset", "notes", "source"}:
            if row[column]:
                assert getattr(config, option_names.get(column, column)) == float(row[column]), row
        assert config.alpha_learning_rate == config.actor_learning_rate
        assert config.critic_learning_rate == max(config.actor_learning_rate, 3e-4)
        assert config.reward_scale == (100 if "x100" in row["notes"] else 1)
        assert config.normalize_reward == ("standardised" in row["notes"])
        assert getattr(config, "max_q_backup", False) == ("max_q_backup" in row["notes"])


def test_baseline_presets_match_the_published_hyperparameters():
    algorithm_names = {"TD3+BC": "td3_bc", "IQL (CORL)": "iql"}
    option_names = {
        "normalize_states": "normalize_state",
        "hidden_layers": "depth",
        "first_critic_hidden_layers": "critic_depth",
    }
    rows = read_reference_rows("baseline_hyperparameters.csv")
    assert len({row["algorithm"] for row in rows}) == 7
    for row in rows:
        title, dataset = row.pop("algorithm"), row.pop("dataset")
        algorithm = algorithm_names.get(title, title.lower())
        published = {option_names.get(column, column): text for column, text in row.items() if text}
        if algorithm == "msg":
            assert published.pop("depth") == "3"  # msg.py uses the library's default depth
        preset = read_presets(algorithm)[dataset]
        expected = make_algorithm_configs(algorithm, **preset | published)
        assert make_algorithm_configs(algorithm, **preset) == expected, (algorithm, dataset)


def test_drnd_presets_match_the_published_training_lengths():
    expected = {row["dataset"]: int(row["steps"]) for row in read_reference_rows("drnd_steps.csv")}
    datasets = read_presets("sac_drnd").keys() - BUILTIN_DATASETS
    assert {dataset: make_preset_config("sac_drnd", dataset).steps for dataset in datasets} == expected
