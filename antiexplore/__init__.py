"""A PyTorch library and benchmark suite for offline reinforcement learning.

The public names are imported lazily, so that `Policy` and `score_table` do not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from antiexplore.data.loading import load_dataset
    from antiexplore.policy import Policy
    from antiexplore.reporting.plots import plot_results
    from antiexplore.reporting.run_results import load_metrics, load_results
    from antiexplore.reporting.tables import score_table
    from antiexplore.training.agent_loader import load_agent
    from antiexplore.training.fit import fit, select
    from antiexplore.training.train import train

__version__ = "0.3.0"
__all__ = [
    "Policy",
    "__version__",
    "fit",
    "load_agent",
    "load_dataset",
    "load_metrics",
    "load_results",
    "plot_results",
    "score_table",
    "select",
    "train",
]

_MODULES = {
    "Policy": "policy",
    "load_dataset": "data.loading",
    "load_metrics": "reporting.run_results",
    "load_results": "reporting.run_results",
    "plot_results": "reporting.plots",
    "score_table": "reporting.tables",
    "load_agent": "training.agent_loader",
    "fit": "training.fit",
    "select": "training.fit",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
