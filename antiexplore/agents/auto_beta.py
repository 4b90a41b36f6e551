"""The config validation of `--beta auto`. Its losses are in `algorithms/sac_rnd_auto.py`."""

from antiexplore.config.schema import RunConfig, has_auto_default
from antiexplore.utils.errors import UserError


class Tether:
    """The constraint of `--beta auto` in 0.2.0, whose copies of `sac_rnd.py` import this name.

    Constructing it raises `UserError`. Those copies never do so with a numeric beta.
    """

    def __init__(self, *arguments: object) -> None:
        raise UserError("Tether is no longer supported. Start from a copy of algorithms/sac_rnd_auto.py.")


def check_auto_beta(config: RunConfig, algorithm_name: str, has_data: bool) -> None:
    """Raise a `UserError` unless the losses of the algorithm file implement the kind of beta in `config`."""
    implements_auto = has_auto_default(type(config))
    if not config.is_self_tuned:
        if implements_auto:
            raise UserError(
                f"{algorithm_name} takes no numeric --beta, --actor_beta or --critic_beta. "
                "For a fixed beta, use sac_rnd."
            )
    elif not has_data or getattr(config, "bonus_sign", -1) > 0:
        raise UserError(
            "--beta auto keeps the policy near a dataset, so it needs --dataset and --bonus_sign -1. "
            "To explore, train sac_rnd with a numeric --beta."
        )
    elif not implements_auto:
        raise UserError(
            f"The losses in {algorithm_name}.py need a numeric beta, but beta is auto, which is the default "
            "for a dataset without a preset.\n"
            "Give --beta a number, or copy algorithms/sac_rnd_auto.py, which has the losses of --beta auto."
        )
