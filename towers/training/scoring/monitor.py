"""Follows one score from evaluation to evaluation: the best so far, when to lower the rate, and when to stop."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from towers.errors import TowersError
from towers.settings import choose
from towers.training.config.schema import Config, TrainOptions
from towers.training.recipe.optimizers import Plateau, plateau_of
from towers.training.storage.checkpoints import Standing


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Unless it `keeps_best`, it serves only the `plateau` schedule."""

    score: str
    is_higher_better: bool
    keeps_best: bool
    patience: int | None
    plateau: Plateau | None

    @classmethod
    def of(cls, config: Config, directions: Mapping[str, bool | None], can_evaluate: bool) -> "Monitor | None":
        """`directions` says, for each score of an evaluation, whether higher is better."""
        train, plateau = config.train, plateau_of(config.optimizer.schedule)
        if not (train.keeps_best or plateau):
            return None
        if not can_evaluate:
            key = "train.monitor" if train.monitor else "train.patience" if train.patience else "The plateau schedule"
            raise TowersError(f"{key} needs evaluations. Set data.eval or data.eval_fraction.")
        asked = _asked(train)
        score = next((name for name in directions if name.lower() == asked.lower()), asked)
        try:
            is_higher_better = choose("train.monitor", score, directions)
        except TowersError as error:
            raise TowersError(f"{error} Any other score must be listed in metrics.") from None
        if train.better:
            is_higher_better = train.better == "higher"
        if is_higher_better is None:
            raise TowersError(
                f"train.monitor: say which values of {score} are better, as train.better: higher or lower."
            )
        return cls(score, is_higher_better, train.keeps_best, train.patience, plateau)

    def resumed(self, standing: Standing | None) -> Standing:
        fresh = Standing(self.score, self.is_higher_better)
        if standing is None:
            return fresh
        if (standing.score, standing.is_higher_better) != (self.score, self.is_higher_better):
            raise TowersError(
                f"This run has so far looked for {_aim(standing)}, and train.monitor now asks for {_aim(fresh)}. "
                "Choose a new output_dir; init.checkpoint starts a new run from the old weights."
            )
        if not self.keeps_best:
            return dataclasses.replace(standing, best=None)
        if standing.best is None and standing.record is not None:  # Its weights were not kept, so it does not count.
            return dataclasses.replace(standing, record=None, no_better=0)
        return standing

    def after(self, standing: Standing, step: int, scores: Mapping[str, Any]) -> Standing:
        """A tie is no better."""
        value, record, sign = scores[self.score], standing.record, 1 if self.is_higher_better else -1
        standing = dataclasses.replace(standing, step=step)
        if value is not None and (record is None or sign * value > sign * record):
            best = {"step": step, **scores} if self.keeps_best else None
            return dataclasses.replace(standing, record=value, best=best, no_better=0, at_this_rate=0)
        standing = dataclasses.replace(
            standing, no_better=standing.no_better + 1, at_this_rate=standing.at_this_rate + 1
        )
        if self.plateau and standing.at_this_rate >= self.plateau.patience:
            return dataclasses.replace(standing, at_this_rate=0, cuts=standing.cuts + 1)
        return standing

    def gives_up(self, standing: Standing) -> bool:
        return self.patience is not None and standing.no_better >= self.patience


def require_same_score(train: TrainOptions, standing: Standing) -> None:
    """Refuses to use a run's best checkpoint if the config monitors another score than the one that chose it."""
    if _asked(train).lower() != standing.score.lower():
        raise TowersError(
            f"This run's best is that with {_aim(standing)}, but the config monitors {_asked(train)}. "
            f"Set train.monitor to {standing.score}."
        )


def _asked(train: TrainOptions) -> str:
    return (train.monitor or "loss").removeprefix("val_")


def _aim(standing: Standing) -> str:
    return f"the {'highest' if standing.is_higher_better else 'lowest'} {standing.score}"
