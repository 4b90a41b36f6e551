"""How a grid resolves to algorithms and to distinct runs."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, read_run_metadata

from antiexplore.runs.populations import split_evenly
from antiexplore.utils.errors import UserError

SAC_RND_SOURCE = (ROOT / "algorithms" / "sac_rnd.py").read_text()


def test_auto_beta_and_the_default_without_a_preset_resolve_to_sac_rnd_auto(plan_path):
    path = plan_path("sac_rnd_auto")
    assert path.name.startswith("sac_rnd_auto-")
    assert plan_path("sac_rnd") == plan_path("sac_rnd", beta="auto") == path
    assert plan_path(str(ROOT / "algorithms" / "sac_rnd.py")) == path


def test_grid_can_mix_auto_and_numeric_beta(plan_grid):
    runs = plan_grid("sac_rnd", beta=["auto", 2])
    assert [(run.algorithm.name, run.config.beta) for run in runs] == [
        ("sac_rnd_auto", "auto"),
        ("sac_rnd", 2),
    ]


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("mine.py", SAC_RND_SOURCE),
        ("sac_rnd.py", SAC_RND_SOURCE + "\nEDITED = True"),
        ("sac_rnd.py", "from antiexplore.algorithms import sac_rnd\nclass Mine(sac_rnd.SacRnd): pass"),
    ],
    ids=["copy", "edited in place", "subclass"],
)
def test_user_code_is_never_replaced_by_sac_rnd_auto(plan_grid, file, source):
    Path(file).write_text(source)
    with pytest.raises(UserError, match="--beta a number"):
        plan_grid(file)
    [run] = plan_grid(file, beta=2)
    assert run.algorithm.code.path == Path(file).resolve()


def test_option_without_effect_makes_no_duplicate_run(plan_grid):
    runs = plan_grid("sac_rnd", beta=["auto", 2], novelty_limit=[2, 3])
    assert [(run.config.beta, run.config.novelty_limit) for run in runs] == [
        ("auto", 2),
        ("auto", 3),
        (2, 1.05),
    ]
    assert "novelty_limit" in runs[-1].static_metadata["unused"]
    assert "novelty_limit" not in runs[-1].static_metadata["changed"]


def test_option_without_effect_in_any_run_is_reported(plan_path, plan_grid, capsys):
    plan_grid("cql", lagrange=[False, True], target_gap=5)
    assert "no effect" not in capsys.readouterr().err
    assert plan_path("cql", target_gap=5) == plan_path("cql")
    assert "--target_gap has no effect without --lagrange." in capsys.readouterr().err


def test_inherited_option_keeps_its_effect_if_a_subclass_reads_it(plan_grid):
    Path("mine.py").write_text(
        "from antiexplore.algorithms import sac_rnd\n"
        "class Mine(sac_rnd.SacRnd):\n"
        "    def bonus(self, state, action): return super().bonus(state, action) / self.config.novelty_limit"
    )
    assert [run.config.novelty_limit for run in plan_grid("mine.py", beta=2, novelty_limit=[2, 3])] == [2, 3]


def test_copy_keeps_the_conditions_that_it_declares(plan_grid):
    Path("mine.py").write_text((ROOT / "algorithms" / "cql.py").read_text())
    assert len(plan_grid("mine.py", target_gap=[2, 3])) == 1


def test_option_that_does_not_affect_training_makes_no_duplicate_run(train_run, plan_path):
    path = train_run("bc")
    assert plan_path("bc", log_every=7, compile="false", skip_statistical_tests=True) == path
    assert "skip_statistical_tests" not in read_run_metadata(path)["settings"]


@given(st.integers(1, 200), st.integers(1, 50))
def test_split_evenly_keeps_all_items_in_the_fewest_chunks(item_count, max_size):
    chunks = split_evenly(range(item_count), max_size)
    assert [item for chunk in chunks for item in chunk] == list(range(item_count))
    assert max(map(len, chunks)) <= max_size
    assert (len(chunks) - 1) * max_size < item_count
