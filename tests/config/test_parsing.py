"""Parsing of option values, config files and sweep files, and their size limits."""

import argparse
import itertools
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Optional

import numpy as np
import pyrallis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_algorithm_configs

from antiexplore.config.parsing import (
    make_field_parser,
    make_number_parser,
    parse_overrides,
    parse_untyped_value,
    read_config,
    read_sweep,
)
from antiexplore.config.schema import Between, RunConfig
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError

Color = Enum("Color", ["red", "blue"])


class Angle(float):
    pass


pyrallis.decode.register(Angle, lambda text: Angle(text.removesuffix("deg")))


@dataclass(frozen=True)
class Config(RunConfig):
    color: Color = Color.red
    directory: Path | None = None
    layers: Optional[int] = None  # noqa: UP045
    clip: Annotated[float | None, Between(0)] = None
    width: int | str = "auto"
    angle: Angle = 0


def parse_option(name, text):
    [config] = make_algorithm_configs("sac_rnd", **{name: text})
    return getattr(config, name)


def write_yaml(directory, text, encoding="utf-8"):
    path = directory / "config.yaml"
    path.write_bytes(text.encode(encoding))
    return path


@given(st.integers(1, 10**15))
def test_integer_is_parsed_from_common_notations(number):
    for text in (f"{number}", f"{number:_}", f"{number}.0", f"{number:.20e}", f" {number} "):
        assert parse_option("steps", text) == number


@given(st.floats(0, 1e30))
def test_float_round_trips_exactly(number):
    assert parse_option("actor_beta", repr(number)) == parse_option("actor_beta", number) == number


@pytest.mark.parametrize("text", ["no", "1.10", "2027_01", "a,b", "100%"])
def test_string_option_is_not_coerced(text):
    assert parse_option("out", text) == text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("critic_layernorm", "flase", "true or false"),
        ("batch_size", "2.7", "an integer"),
        ("batch_size", "0", "at least 1"),
        ("batch_size", "1,024", "commas separate grid values"),
        ("steps", "1,500", "one value"),
        ("steps", "1e999999999", "finite"),
        ("gamma", "1.5", "at most 1"),
        ("beta", "nan", "finite"),
        ("beta", "-1", "at least 0"),
        ("beta", "1,", "a number"),
        ("seed", [], "empty"),
        ("prior", "flim_last", "Did you mean 'film_last'"),
        ("bonus_sign", "0", "-1, 1"),
        ("bta", "1", "Did you mean 'beta'"),
    ],
)
def test_invalid_value_raises_an_error_with_its_cause(name, text, message):
    with pytest.raises(UserError, match=message):
        parse_option(name, text)


def test_error_omits_an_infinite_bound():
    with pytest.raises(UserError, match="beta must be at most 0, not 1"):
        make_algorithm_configs("msg", beta=1)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("color", "blue", [Color.blue]),
        ("directory", "a/b,none", [Path("a/b"), None]),
        ("layers", "3e2,~", [300, None]),
        ("clip", "null,.5", [None, 0.5]),
        ("width", "1e3,auto", [1000, "auto"]),
        ("angle", "90deg", [90]),
    ],
)
def test_custom_types_are_parsed(name, text, expected):
    assert parse_overrides(Config, {name: text}) == {name: expected}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("color", "2.7", "one of red, blue"), ("layers", "2.7", "an integer"), ("angle", "2.7rad", "Angle")],
)
def test_invalid_value_of_a_custom_type_names_the_type(name, text, message):
    with pytest.raises(UserError, match=f"{name} must be.*{message}"):
        parse_overrides(Config, {name: text})


def test_global_pyrallis_decoders_are_unchanged():
    assert pyrallis.decode(float, "inf") == float("inf")
    assert pyrallis.decode(int, 2.7) == 2
    assert pyrallis.decode(bool, 2) is True


@given(st.one_of(st.integers(), st.floats(-1e15, 1e15), st.booleans(), st.none(), st.just("film_last")))
def test_untyped_value_round_trips(value):
    assert parse_untyped_value(str(value)) == value


def test_argument_parsers_accept_the_syntax_of_options():
    assert make_number_parser(int, 1)("1e6") == 1_000_000
    assert make_field_parser("eval_episodes")("1_000") == 1000


@pytest.mark.parametrize("text", ["0", "1e10", "nan", "inf", "many"])
def test_argument_parsers_reject_invalid_values(text):
    number_parsers = [make_number_parser(number_type, 1, 100) for number_type in (int, float)]
    for parse in (*number_parsers, make_field_parser("eval_episodes")):
        with pytest.raises(argparse.ArgumentTypeError, match="must be"):
            parse(text)


@pytest.mark.parametrize(
    ("algorithm", "name", "limit"),
    [
        ("sac_n", "steps", 10**15),
        ("sac_n", "buffer_size", 10**15),
        ("sac_n", "batch_size", 10**10),
        ("sac_n", "hidden_dim", 10**7),
        ("sac_n", "eval_episodes", 10**5),
        ("sac_n", "updates_per_step", 10**5),
        ("edac", "num_critics", 10**9),
        ("sac_rnd", "rnd_hidden_dim", 10**7),
        ("sac_rnd", "rnd_pretrain_steps", 10**15),
    ],
)
def test_integer_option_has_an_upper_bound(algorithm, name, limit):
    assert getattr(make_algorithm_configs(algorithm, **{name: limit})[0], name) == limit
    with pytest.raises(UserError, match=f"{name} must be.*at most {limit:,},"):
        make_algorithm_configs(algorithm, **{name: limit + 1})


@pytest.mark.parametrize(
    "seeds",
    [range(10**9), itertools.count(), np.broadcast_to(0, 10**9), "1," * 10**5],
    ids=lambda seeds: type(seeds).__name__,
)
def test_oversized_list_is_rejected_without_being_materialized(seeds):
    with pytest.raises(UserError, match=r"seed has too many values.*10,000"):
        parse_overrides(RunConfig, {"seed": seeds})


@pytest.mark.parametrize("seeds", [{1, 2}, iter([1, 2]), np.arange(1, 3), (1, 2)])
def test_any_collection_is_a_grid_axis(seeds):
    assert parse_overrides(RunConfig, {"seed": seeds, "steps": np.array(5)}) == {"seed": [1, 2], "steps": [5]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_is_read_with_crlf_and_common_encodings(tmp_path, encoding):
    text = '---\r\n# β\r\nsteps: 3e6\r\nbeta: "1e-3"\r\nseed: [0, 1]\r\nout: no\r\n'
    text += "critic_layernorm: False\r\nenv: null\r\n"
    options = read_config(write_yaml(tmp_path, text, encoding))
    assert parse_overrides(Algorithm.load("sac_rnd").config_class, options) == {
        "steps": [3_000_000],
        "beta": [0.001],
        "seed": [0, 1],
        "out": ["no"],
        "critic_layernorm": [False],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("beta: 1\nbeta: 2\n", "line 2: beta is set twice"),
        ("seed: 1\ndataset:\n", "line 2: this option has no value"),
        ("beta:1\n", "space after the colon"),
        ("rnd:\n  beta: 1\n", "line 1.*no nesting"),
        ("seed: 1\n<<: {beta: 1}\n", "line 2: the merge key `<<` is not supported"),
        ("beta: [1\n", "not valid YAML"),
    ],
)
def test_ambiguous_config_file_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_config(write_yaml(tmp_path, text))


OVERSIZED_FILES = {
    "brackets": ("seed: " + "[" * 2000 + "]" * 2000, "nested over 20"),
    "dashes": ("seed:\n" + "- " * 2000, "nested over 20"),
    "cycle": ("seed: &a [*a]", "no nesting"),
    "aliases": (
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "aliases",
    ),
    "long_aliases": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 200}]", "aliases"),
    "bytes": ("#" * 1_000_001, "over 1,000,000 bytes"),
    "keys": ("".join(f"a{n}: 1\n" for n in range(201)), "over 200 keys"),
}


@pytest.mark.parametrize("read_file", [read_config, read_sweep])
@pytest.mark.parametrize("case", OVERSIZED_FILES)
def test_oversized_file_is_rejected(tmp_path, read_file, case):
    text, message = OVERSIZED_FILES[case]
    with pytest.raises(UserError, match=message):
        read_file(write_yaml(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"seed: &a {list(range(100))}\nbeta: *a\ngamma: *a", "too many runs"),
        (f"grids: [&a {{}}{',*a' * 10_000}]", "too many grids"),
    ],
    ids=["runs", "grids"],
)
def test_oversized_sweep_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=f"{message}.*at most"):
        read_sweep(write_yaml(tmp_path, f"algorithm: sac_rnd\n{text}"))
