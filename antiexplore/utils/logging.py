"""The library's logger and progress bars. Both write to stderr, which leaves stdout to results."""

import logging
import sys

from tqdm import tqdm


class _TqdmHandler(logging.Handler):
    """Writes above any active progress bar, to the stream that is `sys.stderr` at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("antiexplore")
logger.addHandler(_TqdmHandler())
logger.propagate = False  # a handler on the root logger would print each message again
if logger.level == logging.NOTSET:  # the application may set the level before this lazy import
    logger.setLevel(logging.INFO)


def create_progress_bar(title: str, completed: int, total: int) -> tqdm:
    """Return a progress bar at step `completed` of `total`."""
    return tqdm(
        desc=title,
        initial=completed,
        total=total,
        unit=" steps",
        unit_scale=True,
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # keeps a redirected log short
        maxinterval=60,
    )
