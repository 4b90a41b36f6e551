import pytest

from antiexplore.config.parsing import Grid, list_builtin_sweeps, read_sweep
from antiexplore.config.presets import make_configs
from antiexplore.data.sources.builtin import BUILTIN_DATASETS
from antiexplore.data.sources.d4rl import get_d4rl_datasets
from antiexplore.data.sources.ogbench import get_ogbench_preset
from antiexplore.nets.conditioning import SCHEMES
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError


def parse_sweep_text(tmp_path, text):
    (tmp_path / "sweep.yaml").write_text(text)
    return read_sweep(str(tmp_path / "sweep.yaml"))


def test_grids_extend_the_top_level_options(tmp_path):
    text = "algorithm: bc, sac_n\nseed: 0\ngrids:\n- steps: 5\n- {algorithm: edac, seed: [1, 2]}\n"
    assert parse_sweep_text(tmp_path, text) == [
        Grid("bc", {"seed": "0", "steps": "5"}),
        Grid("sac_n", {"seed": "0", "steps": "5"}),
        Grid("edac", {"seed": ["1", "2"]}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\n", "no algorithm"),
        ("", "no algorithm"),
        ("algorithm: bc\ngrids:\n  seed: 1\n", "line 2: grids must be a list"),
    ],
)
def test_invalid_sweep_file_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_sweep_text(tmp_path, text)


def test_unknown_sweep_error_suggests_the_closest_name():
    with pytest.raises(UserError, match="Did you mean 'locomotion'"):
        read_sweep("locomtion")


@pytest.mark.parametrize("name", list_builtin_sweeps())
def test_builtin_sweep_has_valid_options_and_datasets(name):
    for grid in read_sweep(name):
        configs = make_configs(Algorithm.load(grid.algorithm).config_class, **grid.flags)
        for dataset in {config.dataset for config in configs if not config.online}:
            is_named = dataset in (*get_d4rl_datasets(), *BUILTIN_DATASETS) or get_ogbench_preset(dataset)
            assert is_named or dataset.startswith(("mujoco/", "data/"))


def test_locomotion_sweep_covers_all_18_datasets():
    assert len(set(read_sweep("locomotion")[0].flags["dataset"])) == 18


@pytest.mark.parametrize(
    ("sweep", "option"),
    [("priors", "prior"), ("predictors", "predictor"), ("built_in_conditioning", "prior")],
)
def test_conditioning_sweep_covers_all_schemes(sweep, option):
    assert set(read_sweep(sweep)[0].flags[option]) == set(SCHEMES)
