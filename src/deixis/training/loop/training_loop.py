"""The loop: updates until the budget is spent, with validations and checkpoints between them."""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean, median

from deixis.core.errors import TrainingError
from deixis.training.data.batch_sampler import BatchSampler
from deixis.training.data.splitting import WarningCallback
from deixis.training.loop.best_checkpoint import CheckpointSaver
from deixis.training.loop.distributed import DistributedContext
from deixis.training.loop.run_directory import Progress
from deixis.training.loop.trainer import Trainer
from deixis.training.recipe import Recipe
from deixis.workflows.evaluation.job import format_names

_LOSS_POINTS = 200  # on the curve of a complete run
_SAVE_INTERVAL_SECONDS = 60
_MAX_OVERHEAD = 0.05  # the fraction of time for checkpoints; under `minutes`, for validation too


class TrainingLoop:
    """Only the main process has a `saver`. It decides for all when to validate and to stop."""

    def __init__(
        self,
        trainer: Trainer,
        sampler: BatchSampler,
        distributed: DistributedContext,
        recipe: Recipe,
        saver: CheckpointSaver | None,
        progress: Progress,
        start_time: float,
    ) -> None:
        self._trainer, self._sampler, self._distributed = trainer, sampler, distributed
        self._recipe, self._saver, self._progress = recipe, saver, progress
        self._origin = start_time - progress.seconds
        self._recent_losses: list[dict[str, float]] = []
        self._saved_at = self._validated_at = self._get_elapsed_seconds()
        self._save_seconds = 0.0
        self._schedule_origin: tuple[float, float] | None = None  # seconds and progress.done
        self._validation_seconds = (progress.best or {}).get("seconds", 0.0)
        self._step_durations: deque[float] = deque(maxlen=5)
        self._step_seconds_at_validation = 0.0

    def run_steps(self, warn: WarningCallback, on_progress: Callable[[Progress], object]) -> None:
        progress, saver, reported = self._progress, self._saver, set[str]()
        if saver and not progress.step and not saver.initial.new_tensor_names:
            self._run_validation(saver)  # so that training never returns a worse model
            on_progress(progress)
        steps = self._sampler.iterate_steps(progress.step, self._distributed.device)
        while progress.done < 1 and not progress.stopped_early:
            step_start = self._get_elapsed_seconds()
            step_batches = next(steps)
            for warning in step_batches.warnings:
                if warning not in reported:
                    reported.add(warning)
                    warn(warning)
            losses = self._trainer.run_step(step_batches.batches, progress.step, progress.done)
            if losses is None:
                raise self._create_non_finite_error()
            progress.step += 1
            self._step_durations.append(self._get_elapsed_seconds() - step_start)
            if saver:
                self._finish_step(saver, losses)
                on_progress(progress)
            status = self._distributed.broadcast_object((progress.done, progress.stopped_early))
            progress.done, progress.stopped_early = status

    def _finish_step(self, saver: CheckpointSaver, losses: dict[str, float]) -> None:
        progress, recipe, before = self._progress, self._recipe, self._progress.done
        progress.seconds = self._get_elapsed_seconds()
        progress.done = self._compute_budget_fraction()
        self._recent_losses.append(losses)
        if int(progress.done * _LOSS_POINTS) > int(before * _LOSS_POINTS):
            rows, self._recent_losses = self._recent_losses, []
            names = dict.fromkeys(name for row in rows for name in row)
            means = {name: fmean(row.get(name, 0) for row in rows) for name in names}
            saver.reporter.log_scalars("training", means, progress.step)
            progress.losses.append({"step": progress.step, **means})
        count = recipe.validations or 1
        is_due = int(progress.done * count) > int(before * count)
        if recipe.minutes:
            allowance = (progress.seconds - self._validated_at) * _MAX_OVERHEAD
            is_due = is_due and allowance >= self._validation_seconds and progress.done < 0.85
            # Without one measurement, the time of the last validation could not be reserved.
            is_due |= not progress.validations and progress.done >= 0.5
        if is_due or progress.done >= 1:
            self._run_validation(saver)
        interval = max(_SAVE_INTERVAL_SECONDS, self._save_seconds / _MAX_OVERHEAD)
        is_due |= self._get_elapsed_seconds() - self._saved_at > interval
        if is_due and progress.done < 1 and not progress.stopped_early:
            self._save_state(saver)

    def _compute_budget_fraction(self) -> float:
        progress, recipe = self._progress, self._recipe
        if not recipe.minutes:
            return progress.step / (recipe.steps or 1)
        # The last validation is part of the budget. If steps have slowed down since a validation
        # was timed, the machine is busier now and the validation will slow down too.
        step_seconds = median(self._step_durations)
        baseline = self._step_seconds_at_validation
        self._step_seconds_at_validation = baseline = min(baseline or step_seconds, step_seconds)
        slowdown = step_seconds / baseline if baseline else 1
        end = recipe.minutes * 60 - 1.2 * slowdown * self._validation_seconds
        if progress.seconds + step_seconds > end:
            return 1
        # Startup takes time from the budget, but none from the warm-up.
        self._schedule_origin = seconds, done = self._schedule_origin or (
            progress.seconds,
            progress.done,
        )
        remaining_fraction = (1 - done) * (progress.seconds - seconds) / max(end - seconds, 1e-9)
        return max(progress.done, done + remaining_fraction)

    def _run_validation(self, saver: CheckpointSaver) -> None:
        progress, start = self._progress, self._get_elapsed_seconds()
        saver.validate_and_save(self._trainer.updater.copy_averaged_weights(), progress)
        progress.seconds = self._validated_at = self._get_elapsed_seconds()
        self._validation_seconds = progress.seconds - start
        self._step_seconds_at_validation = 0
        progress.validations[-1]["seconds"] = round(self._validation_seconds, 2)
        scores = [validation["score"] for validation in progress.validations]
        since_best = len(scores) - 1 - scores.index(max(scores))
        progress.stopped_early = 0 < self._recipe.patience <= since_best and progress.done < 1

    def _save_state(self, saver: CheckpointSaver) -> None:
        start = self._get_elapsed_seconds()
        saver.directory.write_state(self._progress, self._trainer.get_state())
        self._saved_at = self._get_elapsed_seconds()
        self._save_seconds = self._saved_at - start

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._origin

    def _create_non_finite_error(self) -> TrainingError:
        step, best = self._progress.step, self._progress.best
        saved = (
            f" The last checkpoint and the model of step {best['step']:,} are intact."
            if best
            else ""
        )
        return TrainingError(
            f"The loss or its gradient is not finite at step {step + 1:,}, on the images "
            f"{format_names(self._sampler.get_image_names(step), 64)}.{saved} "
            "Check their labels, or "
            "start again with a lower rate or --precision float32."
        )
