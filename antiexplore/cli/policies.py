"""The commands that produce or use saved policies: `fit`, `select`, `evaluate` and `export`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from antiexplore.cli.data import add_skip_tests_argument
from antiexplore.config.parsing import make_field_parser
from antiexplore.utils.errors import UserError

if TYPE_CHECKING:
    from antiexplore.evaluation.ranking import PolicyRanking
    from antiexplore.storage.run_directory import SavedRun

_RUNS_HELP = "Run directories, or directories that contain runs."
_FIT_OPTIONS = {
    "steps": "Gradient updates per run (default: the dataset's preset, else about one per transition).",
    "hidden_dim": "Width of the hidden layers (default: the dataset's preset, else the algorithm's).",
    "batch_size": "Transitions per update (default: the dataset's preset, else the algorithm's).",
    "seed": "Random seeds as a comma-separated list; each candidate trains with each seed (default: 0,1).",
    "gamma": "Discount factor for training (default: the algorithm's). Estimated returns are undiscounted.",
    "algorithm": "Name or path of an algorithm to train beside BC (default: sac_rnd_auto, or dqn_rnd).",
    "compile": "Whether to compile the update step: auto, true or false (default: auto).",
}


def add_selection_commands(commands: argparse._SubParsersAction) -> None:
    fit = commands.add_parser(
        "fit", help="Train several policies on a dataset, and select one by off-policy evaluation."
    )
    fit.add_argument("dataset", help="A dataset file, a table description (YAML), or a dataset name.")
    for name, help_text in _FIT_OPTIONS.items():
        fit.add_argument(f"--{name}", metavar="X", help=help_text)
    fit.add_argument(
        "--out",
        type=Path,
        default=Path("runs"),
        metavar="DIR",
        help="Directory for the runs (default: runs).",
    )
    fit.set_defaults(run=_run_fit)

    select = commands.add_parser(
        "select", help="Rank saved policies by off-policy evaluation, without a simulator."
    )
    select.add_argument("runs", nargs="+", type=Path, help=_RUNS_HELP)
    select.add_argument("--dataset", help="Dataset to evaluate on (default: the runs' training dataset).")
    select.set_defaults(run=_run_select)

    for parser in (fit, select):
        parser.add_argument(
            "--env", default="", help="The dataset's environment; it is not used to rank the policies."
        )
        add_skip_tests_argument(parser)
        parser.add_argument(
            "--device", default="auto", help="Device to train on: auto, cpu, cuda or cuda:N (default: auto)."
        )
        parser.add_argument("--json", action="store_true", help="Print the ranking as one JSON object.")


def _run_fit(options: argparse.Namespace) -> None:
    from antiexplore.training.fit import fit

    names = *_FIT_OPTIONS, "device", "skip_statistical_tests"
    flags = {name: value for name in names if (value := vars(options)[name]) is not None}
    _print_ranking(fit(options.dataset, options.env, options.out, **flags), options.json)


def _run_select(options: argparse.Namespace) -> None:
    from antiexplore.training.fit import select

    ranking = select(
        options.runs, options.dataset, options.env, options.device, options.skip_statistical_tests
    )
    _print_ranking(ranking, options.json)


def _print_ranking(ranking: "PolicyRanking", as_json: bool) -> None:
    from antiexplore.storage.metadata import dump_json

    print(dump_json(ranking.as_dict()) if as_json else ranking)


def add_evaluate_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "evaluate", help="Evaluate saved policies in a simulator, or record a video."
    )
    parser.add_argument("runs", nargs="+", type=Path, help=_RUNS_HELP)
    parser.add_argument(
        "--env",
        default="",
        help="A gymnasium id or D4RL name to evaluate in (default: the run's environment).",
    )
    parser.add_argument(
        "--episodes",
        type=make_field_parser("eval_episodes"),
        help="Number of evaluation episodes (default: the run's eval_episodes).",
    )
    parser.add_argument(
        "--seed",
        type=make_field_parser("seed"),
        help="Seed of the episodes' resets (default: the run's seed).",
    )
    parser.add_argument("--video", type=Path, metavar="FILE.mp4", help="Record the first episode of one run.")
    parser.add_argument(
        "--json", action="store_true", help="Print one JSON line per run, which `antiexplore table` can read."
    )
    parser.set_defaults(run=_run_evaluate)


def _run_evaluate(options: argparse.Namespace) -> None:
    from antiexplore.evaluation.evaluator import evaluate_runs
    from antiexplore.reporting.tables import format_evaluation_table
    from antiexplore.storage.metadata import dump_json

    lines = list(evaluate_runs(options.runs, options.env, options.episodes, options.seed, options.video))
    print("\n".join(map(dump_json, lines)) if options.json else format_evaluation_table(lines))


def add_export_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("export", help="Write a policy as an ONNX model.")
    parser.add_argument(
        "source",
        type=Path,
        metavar="run",
        help="A policy file, a run directory, or a directory that contains runs; a directory stands for the "
        "policy that `select` or `fit` ranked highest in it, or else for the latest policy of its only run.",
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE.onnx", help="The model file to write."
    )
    parser.add_argument(
        "--sample", action="store_true", help="Export the stochastic policy instead of the evaluation action."
    )
    parser.add_argument(
        "--noise-input",
        action="store_true",
        help="Make a stochastic model take its standard normal noise as a second input, named noise.",
    )
    parser.add_argument(
        "--allow-diverged", action="store_true", help="Export a policy even if its run diverged."
    )
    parser.set_defaults(run=_run_export)


def _run_export(options: argparse.Namespace) -> None:
    from antiexplore.policy import Policy
    from antiexplore.policy.onnx import export_onnx

    if options.out.suffix.lower() != ".onnx":
        raise UserError(f"--out must name an .onnx file, not {options.out}.")
    policy_path, description = _resolve_policy_file(options.source, options.allow_diverged)
    policy = Policy.load(policy_path)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    model = export_onnx(policy, options.out, options.sample, options.noise_input)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    print(f"Wrote {options.out} from {policy_path}" + (f" ({description})" if description else ""))
    for tensor in (*model.graph.input, *model.graph.output):
        shape = ", ".join(str(dim.dim_param or dim.dim_value) for dim in tensor.type.tensor_type.shape.dim)
        columns = metadata.get(f"{tensor.name.removeprefix('past_')}_columns", [])
        print(f"{tensor.name} [{shape}]  {', '.join(columns)}".rstrip())


def _resolve_policy_file(source: Path, allow_diverged: bool) -> tuple[Path, str]:
    """Return the policy file that `source` stands for, and a description of how it was chosen."""
    from antiexplore.policy import POLICY_FILE
    from antiexplore.storage.discovery import filter_readable_runs, read_run_directories
    from antiexplore.storage.run_directory import METADATA_FILE
    from antiexplore.utils.logging import logger

    policy_path = source / POLICY_FILE if source.is_dir() else source
    directory = policy_path.resolve().parent
    if not source.exists() or (policy_path.exists() and not (directory / METADATA_FILE).exists()):
        return policy_path, ""  # a missing file, or a policy that was copied out of its run directory
    runs = filter_readable_runs(list(read_run_directories([source if source.is_dir() else directory])))
    eligible = [run for run in runs if run.metadata["status"] != "diverged"]
    if not eligible and not allow_diverged:
        cause = runs[0].metadata.get("cause") or "no cause was recorded"
        raise UserError(
            f"{runs[0].location} diverged: {cause}.\n"
            "Export another run, or pass --allow-diverged to export its policy regardless."
        )
    if 0 < len(eligible) < len(runs):
        logger.warning(f"Skipped {len(runs) - len(eligible)} of {len(runs)} runs, which diverged.")
    run, description = runs[0], ""
    if source.is_dir():
        run, policy_path, description = _choose_policy(eligible or runs, source)
    if run.metadata["status"] == "running":
        step, total = run.metadata["step"], run.metadata["config"]["steps"]
        logger.warning(f"{run.location} is unfinished, at step {step:,} of {total:,}.")
    elif cause := run.metadata.get("cause"):
        logger.warning(f"{run.location} has no valid result: {cause}.")
    return policy_path, description


def _choose_policy(runs: Sequence["SavedRun"], source: Path) -> tuple["SavedRun", Path, str]:
    """Choose the policy that `select` ranked highest among `runs`, or else the latest of a single run."""
    from antiexplore.policy import POLICY_FILE
    from antiexplore.storage.evaluation_files import read_selection

    # `select` skips the runs that have no checkpoint yet, too.
    runs = [run for run in runs if (run.directory.path / POLICY_FILE).exists()] or runs[:1]
    selections = {run: selection for run in runs if (selection := read_selection(run))}
    if len(runs) == 1 and not selections:
        return runs[0], runs[0].directory.path / POLICY_FILE, "the latest policy; `select` has not ranked it"
    if len(selections) < len(runs) or len({selection.ranking_id for selection in selections.values()}) > 1:
        raise UserError(
            f"{source} holds {len(runs)} runs that have not been ranked together.\n"
            f"Run `antiexplore select` on it first, or pass one run, such as {runs[0].location}."
        )
    for run, selection in selections.items():
        if selection.step != run.metadata["step"]:
            raise UserError(
                f"{run.location} was ranked at step {selection.step:,}, but is now at step "
                f"{run.metadata['step']:,}.\nRun `antiexplore select` again, or pass a policy file."
            )
    run, selection = min(selections.items(), key=lambda item: item[1].rank)
    directory, is_latest = run.directory, selection.policy_step == selection.step
    path = directory.path / POLICY_FILE if is_latest else directory.get_policy_path(selection.policy_step)
    return run, path, f"step {selection.policy_step:,}, rank {selection.rank} in `select`"
