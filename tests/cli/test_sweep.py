import subprocess
import sys

from antiexplore.cli.sweep import format_requested_runs
from antiexplore.config.parsing import Grid, read_sweep


def parse_run_counts(grids):
    return [line.split() for line in format_requested_runs(grids).splitlines()[2:]]


def test_runs_are_counted_by_algorithm_and_source():
    grids = [
        Grid("bc", {"dataset": "a,b", "seed": ["0", "1", "2"]}),
        Grid("bc", {"dataset": "b", "hidden_dim": "8,16"}),
        Grid("dqn", {"env": "CartPole-v1", "mode": "online"}),
    ]
    assert parse_run_counts(grids) == [["bc", "a", "3"], ["bc", "b", "5"], ["dqn", "CartPole-v1", "1"]]


def test_large_builtin_sweep_is_counted_without_loading_data():
    assert sum(int(row[-1]) for row in parse_run_counts(read_sweep("priors"))) == 3_861


def test_sweep_command_module_does_not_import_torch():
    check = "import sys, antiexplore.cli.sweep; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
