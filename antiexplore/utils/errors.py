"""User errors, which commands report as a short message with no traceback."""

import difflib
import importlib
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class UserError(Exception):
    """Invalid input or configuration.

    The message names the cause and the remedy in one or two lines. Commands print it without a traceback
    and exit with status 1.
    """


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> UserError:
    """Return an error that suggests the closest of `known_names`, or lists them all if none is close."""
    choices = sorted(known_names)
    if closest := difflib.get_close_matches(name, choices, n=1):
        return UserError(f"Unknown {kind} {name!r}. Did you mean {closest[0]!r}?")
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")


def format_exception_summary(error: Exception) -> str:
    """Return the type and message of `error` on one line, truncated for quoting in a `UserError`."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.250}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a `UserError` that names the package extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"This needs {module}. In a clone of antiexplore, run: pip install '.[{extra}]'"
        ) from None


def exit_on_signal(signal_number: int, _frame: object) -> None:
    """Signal handler that raises `SystemExit` once.

    Later signals are ignored, because one that interrupted the shutdown of the workers would hang it.
    """
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    raise SystemExit(128 + signal_number)


@contextmanager
def handle_user_errors() -> Iterator[None]:
    """Wrap a command's entry point: exit without a traceback on `UserError`, `OSError` or a stop signal."""
    for stop_signal in STOP_SIGNALS:
        if signal.getsignal(stop_signal) in (signal.default_int_handler, signal.SIG_DFL):
            signal.signal(stop_signal, exit_on_signal)
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
