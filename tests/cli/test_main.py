import subprocess
import sys

import pytest

import antiexplore
from antiexplore.cli.main import main


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"antiexplore {antiexplore.__version__}\n"


def test_building_the_parser_imports_no_large_package():
    code = "import sys; from antiexplore.cli.main import create_parser; create_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "pandas", "scipy", "pydantic"} & set(modules)
