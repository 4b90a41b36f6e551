import inspect
import subprocess
import sys

import pytest

from antiexplore.cli.main import main
from antiexplore.runs.registry import Algorithm, list_algorithms


def test_help_lists_each_algorithm_with_its_summary(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    lines = capsys.readouterr().out.partition("algorithms:\n")[2].splitlines()
    summaries = dict(line.split(maxsplit=1) for line in lines)
    assert list(summaries) == sorted(list_algorithms())
    for name, summary in summaries.items():
        docstring = inspect.getdoc(inspect.getmodule(Algorithm.load(name).agent_class))
        assert docstring.startswith(summary.split()[0])
        assert summary.endswith(".")
        assert "arXiv" not in summary


@pytest.mark.slow
def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from antiexplore.cli.main import main; main()"
    assert b"sac_rnd" in subprocess.check_output([sys.executable, "-c", code, "train", "--help"])
