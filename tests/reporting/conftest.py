import itertools

import pytest
from records import write_run

from antiexplore.cli.main import main


@pytest.fixture
def write_runs(tmp_path):
    """Write one run per score to runs/0, runs/1, ..., with consecutive seeds, and return runs/."""
    indices = itertools.count()

    def write_seeds(scores, *arguments, first_seed=0, **options):
        for seed, score in enumerate(scores, first_seed):
            write_run(tmp_path / "runs" / str(next(indices)), score, seed, *arguments, **options)
        return tmp_path / "runs"

    return write_seeds


@pytest.fixture
def run_table_command(capsys):
    """Run `antiexplore table`, and return its stdout."""

    def run_command(runs, *flags):
        main(["table", str(runs), *flags])
        return capsys.readouterr().out

    return run_command
