"""Runs the example notebook's cells in a `__main__` without a file, as IPython does, at a small size."""

import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
from support import ROOT

from antiexplore.training import train as train_module

SMALL_FLAGS = {"steps": 4, "log_every": 2, "hidden_dim": 8, "eval_episodes": 1, "compile": "false"}


@pytest.mark.slow
def test_notebook_goes_from_an_agent_class_to_a_table_and_a_figure(tmp_path, monkeypatch):
    train = train_module.train
    monkeypatch.setattr(train_module, "train", lambda agent, **flags: train(agent, **flags | SMALL_FLAGS))
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    monkeypatch.chdir(tmp_path)
    for cell in json.loads((ROOT / "examples" / "results.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), "<cell>", "exec"), vars(notebook))

    values = notebook.results.groupby("method")["value"]
    assert values.count().to_dict() == {"BC": 3, "L1Cloning": 3}
    assert list(notebook.metrics["step"]) == [2, 4] * 6
    assert [text.get_text() for text in notebook.figure.legends[0].get_texts()][:2] == ["L1 loss", "L2 loss"]
    assert notebook.figure._repr_png_().startswith(b"\x89PNG")
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")
    assert all(f"{mean:.1f}" in Path("scores.tex").read_text() for mean in values.mean())
