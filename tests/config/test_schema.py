"""Markers, help groups and the hyperparameters that are derived from a config class."""

from dataclasses import dataclass
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_algorithm_configs

from antiexplore.config.schema import (
    Count,
    Group,
    OnlyIf,
    RunConfig,
    Steps,
    find_unused_fields,
    get_config_fields,
    get_hyperparameters,
    has_auto_default,
)
from antiexplore.runs.registry import Algorithm, list_algorithms
from antiexplore.utils.errors import UserError


@dataclass(frozen=True)
class Config(RunConfig):
    steps: Steps = 10
    variant: str = "a"
    use_schedule: bool = False
    period: Annotated[Count, OnlyIf("variant", "a", "b"), OnlyIf("use_schedule")] = 1


def get_groups(config_class):
    return {name: field.group for name, field in get_config_fields(config_class).items()}


@given(st.sampled_from("abc"), st.booleans())
def test_option_is_used_only_if_all_conditions_hold(variant, use_schedule):
    unused_fields = find_unused_fields(Config(variant=variant, use_schedule=use_schedule))
    assert ("period" not in unused_fields) == (variant in "ab" and use_schedule)


@pytest.mark.parametrize(("variant", "expected"), [("c", "--variant a or b"), ("a", "--use_schedule")])
def test_unused_option_names_its_first_unmet_condition(variant, expected):
    assert str(find_unused_fields(Config(variant=variant))["period"]) == expected


def test_online_options_are_unused_only_offline():
    assert {"buffer_size", "random_steps", "tv"} <= find_unused_fields(RunConfig()).keys()
    assert not find_unused_fields(RunConfig(mode="online"))


def test_condition_on_an_unknown_option_raises_an_error():
    @dataclass(frozen=True)
    class MistypedConfig(Config):
        size: Annotated[int, OnlyIf("varient", "a")] = 1

    with pytest.raises(UserError, match=r"OnlyIf 'varient'.*'variant'"):
        get_config_fields(MistypedConfig)


def test_redeclared_run_option_keeps_its_group():
    assert get_groups(Config)["steps"] is get_groups(RunConfig)["steps"] is Group.TRAINING


@pytest.mark.parametrize(
    ("algorithm", "name", "group"),
    [
        ("sac_n", "num_critics", Group.METHOD),
        ("sac_rnd", "num_critics", Group.LEARNER),
        ("sac_rnd_auto", "novelty_limit", Group.METHOD),
        ("sac_icm", "features", Group.METHOD),
        ("sac_icm", "gamma", Group.LEARNER),
        ("dqn", "buffer_size", Group.ONLINE),
        ("rorl", "precision", Group.HARDWARE),
    ],
)
def test_option_group_follows_the_declaring_class(algorithm, name, group):
    assert get_groups(Algorithm.load(algorithm).config_class)[name] is group


def test_only_sac_rnd_auto_implements_auto():
    names = [name for name in list_algorithms() if has_auto_default(Algorithm.load(name).config_class)]
    assert names == ["sac_rnd_auto"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"beta": 2}, {"beta": 2}), ({"actor_beta": 2}, {"actor_beta": 2, "critic_beta": 1})],
)
def test_hyperparameters_have_a_shorthand_or_its_targets(flags, expected):
    values = get_hyperparameters(*make_algorithm_configs("sac_rnd", **flags))
    assert {name: value for name, value in values.items() if name.endswith("beta")} == expected


def test_offline_hyperparameters_omit_only_the_shared_online_options():
    names = get_hyperparameters(*make_algorithm_configs("dqn")).keys()
    assert "final_epsilon" in names  # stored runs have this key
    assert names.isdisjoint({"buffer_size", "seed", "steps", "dataset", "skip_statistical_tests"})
