"""Classes that differ only in a captured variable, and classes that have no source file."""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_metric_rows, read_run_metadata

from antiexplore.algorithms.bc import Bc
from antiexplore.runs.object_hash import ObjectHasher
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError

FACTORY = """import argparse, dataclasses, enum, functools, logging, threading, types
import numpy as np, torch
import helpers
from antiexplore.algorithms.bc import Bc
from antiexplore.authoring import cosine_decay

SCALE, OPTIONS, LOGGER, LOCK = 0, {{}}, logging.getLogger("mine"), threading.Lock()

@dataclasses.dataclass
class Options:
    scale: float

class Slotted:
    __slots__ = ["scale"]
    def __init__(self, scale): self.scale = scale

def read_scale(): return SCALE

def make_agent(scale):
    global SCALE
    {setup}
    class Mine(Bc):
        {member}
    return Mine
"""
READ_CAPTURED = "def get_scale(self): return captured, LOGGER, LOCK"
# By kind of capture: a statement of the factory function, and a member of the class.
CAPTURES = {
    "closure": ("captured = scale", READ_CAPTURED),
    "class attribute": ("pass", "factor = scale"),
    "default argument": ("pass", "def get_scale(self, value=scale): return value"),
    "keyword default": ("pass", "def get_scale(self, *, value=scale): return value"),
    "global": ("SCALE = scale", "def get_scale(self): return [SCALE for _ in 'a']"),
    "global through a function": ("SCALE = scale", "def get_scale(self): return read_scale()"),
    "global dict": ("OPTIONS['scale'] = scale", "def get_scale(self): return OPTIONS['scale']"),
    "module attribute": ("helpers.SCALE = scale", "def get_scale(self): return helpers.SCALE"),
    "decorated method": ("pass", "get_scale = torch.no_grad()(lambda self: scale)"),
    "property": ("pass", "factor = property(lambda self: scale)"),
    "static method": ("pass", "get_scale = staticmethod(lambda: scale)"),
    "partial method": ("pass", "get_scale = functools.partialmethod(max, scale)"),
    "lambda": ("captured = [None, lambda x: x + 2, lambda x: x * 2][scale]", READ_CAPTURED),
    "torch function": ("captured = [None, torch.relu, torch.tanh][scale]", READ_CAPTURED),
    "torch class": ("captured = [None, torch.nn.ReLU, torch.nn.GELU][scale]", READ_CAPTURED),
    "torch module": ("captured = torch.nn.Softplus(beta=scale)", READ_CAPTURED),
    "tensor": ("captured = torch.zeros(9999).index_fill(0, torch.tensor(5000), scale)", READ_CAPTURED),
    "array": ("captured = np.eye(99) * scale", READ_CAPTURED),
    "numpy scalar": ("captured = np.float32(scale)", READ_CAPTURED),
    "set": ("captured = {'a', 'b', str(scale)}", READ_CAPTURED),
    "namespace": ("captured = argparse.Namespace(scale=scale, lock=LOCK)", READ_CAPTURED),
    "read-only mapping": ("captured = types.MappingProxyType({'scale': scale})", READ_CAPTURED),
    "dataclass": ("captured = Options(scale)", READ_CAPTURED),
    "slots": ("captured = Slotted(scale)", READ_CAPTURED),
    "enum": ("captured = enum.Enum('Kind', 'A B')(scale)", READ_CAPTURED),
    "function attribute": ("read_scale.factor = scale", "def get_scale(self): return read_scale.factor"),
    "decorator argument": ("captured = torch.vmap(lambda x: x, in_dims=scale)", READ_CAPTURED),
    "library closure": ("captured = cosine_decay(scale, 10)", READ_CAPTURED),
}
NOTEBOOK_CELL = """from antiexplore.algorithms.bc import Bc
SCALE, unrelated = {scale}, {unrelated}
class Scaled(Bc):
    def actor_losses(self, batch):
        return {{name: SCALE {operator} loss for name, loss in super().actor_losses(batch).items()}}
"""
JSON_VALUES = st.recursive(
    st.none() | st.integers(-2, 2) | st.text("a'", max_size=2),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.text("ab", max_size=1), children),
)


def write_factory(setup, member):
    Path("helpers.py").write_text("SCALE = 0")
    Path("factory.py").write_text(FACTORY.format(setup=setup, member=member))


@pytest.fixture
def run_cell(monkeypatch):
    """Return a function that executes source in a `__main__` without a file, as IPython does."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))

    def execute_source(source):
        exec(compile(source, "<cell>", "exec"), vars(notebook))
        return notebook

    return execute_source


@pytest.mark.parametrize("kind", CAPTURES)
def test_classes_share_a_run_only_if_they_capture_equal_values(plan_path, kind):
    write_factory(*CAPTURES[kind])
    make_agent = __import__("factory").make_agent
    first, same, other = (plan_path(make_agent(scale)) for scale in (1, 1, 2))
    assert first == same != other


def test_each_captured_value_trains_its_own_run(train_run):
    def make_agent(scale):
        class Scaled(Bc):
            def actor_losses(self, batch):
                return {name: scale * loss for name, loss in super().actor_losses(batch).items()}

        return Scaled

    losses = [float(read_metric_rows(train_run(make_agent(scale)))[0]["actor_loss"]) for scale in (1, 3)]
    assert losses[1] == pytest.approx(3 * losses[0])


def test_class_from_a_notebook_trains_under_its_class_name(run_cell, train_run):
    notebook = run_cell(NOTEBOOK_CELL.format(scale=1, unrelated=0, operator="*"))
    metadata = read_run_metadata(train_run(notebook.Scaled))
    assert (metadata["algorithm"], metadata["status"]) == ("Scaled", "finished")


def test_notebook_run_depends_only_on_the_code_and_variables_in_use(run_cell, plan_path):
    def plan_cell(prefix="", scale=1, unrelated=0, operator="*"):
        source = NOTEBOOK_CELL.format(scale=scale, unrelated=unrelated, operator=operator)
        return plan_path(run_cell(prefix + source).Scaled)

    assert plan_cell() == plan_cell(unrelated=5) == plan_cell("# comment\n\nitems = batch = 3\n")
    assert len({plan_cell(), plan_cell(scale=2), plan_cell(operator="+")}) == 3


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("def compute(x): return x.clamp({}=0)", "min", "max"),
        ("def compute({}): return a - b", "a, b", "b, a"),
        ("@torch.{}()\ndef compute(): pass", "no_grad", "enable_grad"),
        ("@dataclass\nclass compute:\n def __getitem__(self, index): return {}", "1", "2"),
        ("@dataclass\nclass compute:\n sizes: list = field(default_factory=lambda: [{}])", "1", "2"),
        ("os.environ['TEST_SCALE'] = '{}'\ndef compute(): return os.getenv('TEST_SCALE')", "1", "2"),
    ],
)
def test_notebook_helpers_share_a_run_only_if_equal(
    monkeypatch, run_cell, plan_path, template, first, second
):
    monkeypatch.setenv("TEST_SCALE", "0")
    header = "import os, torch\nfrom dataclasses import *\nfrom antiexplore.algorithms.bc import Bc\n"
    footer = "\nclass Mine(Bc):\n def get_helper(self): return compute"
    paths = [
        plan_path(run_cell(header + template.format(text) + footer).Mine) for text in (first, first, second)
    ]
    assert paths[0] == paths[1] != paths[2]


@pytest.mark.parametrize(
    ("container", "expression", "is_seed_captured"),
    [
        ("Namespace", "args.scale", False),
        ("dict", "args['scale']", False),
        ("Namespace", "args.scale, vars(args)", True),
        ("dict", "args['scale'], args.get('seed')", True),
    ],
)
def test_only_the_accessed_items_of_script_options_count(
    run_cell, plan_path, container, expression, is_seed_captured
):
    def plan_script(scale, seed):
        source = (
            "from argparse import Namespace\nfrom antiexplore.algorithms.bc import Bc\n"
            f"args = {container}(scale={scale}, seed={seed})\n"
            f"class Mine(Bc):\n def get_scale(self): return {expression}"
        )
        return plan_path(run_cell(source).Mine)

    assert plan_script(1, 0) != plan_script(2, 0)
    assert (plan_script(1, 0) != plan_script(1, 1)) == is_seed_captured


def test_unresolvable_config_annotation_is_a_user_error(plan_path):
    class Mine(Bc):
        config: "LocalConfig"  # noqa: F821

    with pytest.raises(UserError, match="LocalConfig"):
        plan_path(Mine)


def test_notebook_class_with_its_own_config_is_planned(run_cell, plan_grid):
    source = """from dataclasses import dataclass
from antiexplore.algorithms import bc
from antiexplore.authoring import Weight
@dataclass(frozen=True)
class Config(bc.Config):
    sharpness: Weight = 1.0
class Sharp(bc.Bc):
    config: Config
    def get_length(self): return self.config.steps
"""
    first, second = (plan_grid(run_cell(source).Sharp, sharpness=[1, 2]) for _ in range(2))
    assert first[0].key == second[0].key != second[1].key
    assert first[0].algorithm.code.has_attribute_access("steps")


def test_module_that_a_notebook_method_imports_is_part_of_its_run(run_cell, plan_path):
    source = "from antiexplore.algorithms.bc import Bc\nclass Mine(Bc):\n def load(self): import helpers"
    paths = []
    for scale in (1, 1, 2):
        Path("helpers.py").write_text(f"SCALE = {scale}")
        paths.append(plan_path(run_cell(source).Mine))
    assert paths[0] == paths[1] != paths[2]


@pytest.mark.parametrize("namespace", [{}, {"__name__": "unimported"}, {"__name__": "__main__"}])
def test_classes_from_exec_are_told_apart(plan_path, namespace):
    paths = []
    for operator in "**+":
        exec(NOTEBOOK_CELL.format(scale=1, unrelated=0, operator=operator), variables := dict(namespace))
        paths.append(plan_path(variables["Scaled"]))
    assert paths[0] == paths[1] != paths[2]
    assert paths[0].name.startswith("Scaled-")


def test_classes_from_type_calls_are_told_apart(plan_path):
    first, same, other = (plan_path(type("Dynamic", (Bc,), {"scale": scale})) for scale in (1, 1, 2))
    assert first == same != other


@given(JSON_VALUES, JSON_VALUES)
def test_plain_values_have_equal_hashes_only_if_they_are_equal(first, second):
    first_hash, second_hash = (ObjectHasher({}, ()).hash_value(value) for value in (first, second))
    assert (first_hash == second_hash) == (repr(first) == repr(second))


def test_cyclic_values_are_hashed_by_content():
    hashes = []
    for scale in (1, 1, 2):
        cycle = [np.arange(scale)]
        cycle.append(cycle)
        hashes.append(ObjectHasher({}, ()).hash_value(cycle))
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.slow
def test_hash_is_the_same_in_another_process():
    values = [
        setup.removeprefix("captured = ") for setup, member in CAPTURES.values() if member == READ_CAPTURED
    ]
    write_factory(f"captured = [{', '.join(values)}]", READ_CAPTURED)
    script = (
        "import factory; from antiexplore.runs.registry import Algorithm;"
        "print(Algorithm(factory.make_agent(1)).code.variables_hash)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == Algorithm(__import__("factory").make_agent(1)).code.variables_hash
