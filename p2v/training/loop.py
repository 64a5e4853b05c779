"""The training loop, the same for every task."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from p2v import distributed
from p2v.data.batches import Feeder
from p2v.data.splits import Splits
from p2v.errors import P2VError, Stopped
from p2v.fast.compiling import uncompiled
from p2v.hardware import Hardware
from p2v.progress import notice, track
from p2v.tasks.task import Metrics, Task
from p2v.training.checkpoint import Checkpoint
from p2v.training.run import Run
from p2v.training.signals import StopRequest
from p2v.training.step import Step

MAX_SKIPPED_IN_A_ROW = 20
SAVING_SHARE = 0.01  # of the time, at most


class Trainer:
    def __init__(self, task: Task, data: Splits, run: Run, hardware: Hardware, lineage: list[Any]) -> None:
        self.data, self.run, self.hardware, self.lineage = data, run, hardware, lineage
        self.feeder = Feeder(data.train, task.settings, hardware.device)
        self.per_epoch = self.feeder.steps_per_epoch
        self.total = task.settings.train.epochs * self.per_epoch
        self.step = Step(task, hardware, self.per_epoch)
        self.task = self.step.task
        self.done, self.seconds = 0, 0.0
        self.history: list[Metrics] = []
        self.exact = Hardware(hardware.device, "fp32")  # for the last scores, so that `p2v eval` repeats them
        self.best: dict[str, Any] | None = None  # the epoch that validation prefers, with its weights
        self.writes = distributed.rank() == 0
        self.next_save = time.monotonic() + task.settings.machine.save_seconds

    def fit(self, report: Callable[[float], None]) -> Metrics:
        """Train to the end, from the run's checkpoint if it has one. `report` hears the share that is done."""
        if self.run.checkpoint.exists():
            self._resume(Checkpoint.read(self.run.checkpoint))
        with StopRequest() as stop, self.run.logging(self.history) if self.writes else nullcontext() as self.log:
            try:
                self._train(stop, report)
                metrics = self._evaluate(stop, final=True)
            except Stopped:
                self.save(resumable=True)
                where = f"Stopped at step {self.done:,} of {self.total:,} and saved to {self.run.folder}."
                raise Stopped(f"{where} Repeat the command to go on.", stop.signal) from None
        chosen = self.best["step"] if self.best else self.done
        if self.best and chosen < self.done:
            self.task.load_state_dict(self.best["weights"])
            metrics = self._scores(final=True)
        skipped = int(self.step.counters["skipped"])
        facts = {"epoch": chosen // self.per_epoch, "chosen_by_validation": bool(self.best)}
        metrics |= self.task.conclusions(self.history, self.data, self.exact)
        return {**metrics, **facts, "skipped_steps": skipped, "seconds": self.seconds}

    def finish(self, results: Metrics) -> None:
        """In this order, a crash at any point leaves a run that resumes or is finished."""
        self.save(resumable=True)
        self.run.finish(results)
        self.save(resumable=False)

    def _train(self, stop: StopRequest, report: Callable[[float], None]) -> None:
        epochs = self.task.settings.eval.every_epochs
        every = max(1, round(epochs)) * self.per_epoch if epochs else self.total
        log_every = min(max(self.total // 100, 1), 50)
        batches, size, status = self.feeder.batches(self.done), self.feeder.batch_size, ""
        with track(self.run.folder.name, self.total * size, "clouds", self.done * size) as advance:
            while self.done < self.total:
                if self.done and self.done % every == 0 and not self._evaluated:
                    self._evaluate(stop, final=False)
                started = time.monotonic()
                self.step(next(batches), self.done)
                self.done += 1
                if self.done % log_every == 0 or self.done == self.total:
                    status = self._log()
                elif not self.hardware.cuda and self.done < log_every:  # a first sign of life
                    status = self._status(self._mean_loss())
                if self.done % every == 0 or started > self.next_save:
                    self.hardware.synchronize()  # so that queued work counts as training time
                self.seconds += time.monotonic() - started
                advance(size, status)
                report(self.done / self.total)
                stop.check()
                if time.monotonic() > self.next_save and not self.step.counters["skipped_in_a_row"]:
                    self.save(resumable=True)

    def _mean_loss(self) -> float:
        counters = self.step.counters
        return (counters["loss_sum"] / counters["good_steps"]).item()

    def _status(self, loss: float) -> str:
        return f"epoch {math.ceil(self.done / self.per_epoch)}/{self.task.settings.train.epochs}, loss {loss:.4f}"

    def _log(self) -> str:
        """Reads from the device, which a step never does."""
        counters, loss = self.step.counters, self._mean_loss()
        skipped = int(counters["skipped"])
        if counters["skipped_in_a_row"] >= min(MAX_SKIPPED_IN_A_ROW, self.total):
            raise P2VError(
                f"The loss is no longer finite at step {self.done:,}; the last good checkpoint, if any, is kept. "
                "Start again with a lower train.learning_rate, or with --precision fp32."
            )
        counters["loss_sum"].zero_()
        counters["good_steps"].zero_()
        rate = self.step.optimizer.rate.item()
        self._record({"loss": loss if math.isfinite(loss) else None, "learning_rate": rate, "skipped": skipped})
        return self._status(loss)

    def _record(self, row: Metrics) -> None:
        self.history.append({"step": self.done, "epoch": self.done / self.per_epoch, **row})
        if self.log:
            self.log(self.history[-1])

    def _scores(self, final: bool) -> Metrics:
        with uncompiled(self.hardware.cuda):
            return self.task.evaluate(self.data, self.exact if final else self.hardware, final)

    def _evaluate(self, stop: StopRequest, final: bool) -> Metrics:
        with stop.at_once():
            metrics = self._scores(final)
        scores = {key: value for key, value in metrics.items() if isinstance(value, float)}
        if self._evaluated:  # by a run that was killed while it finished
            return metrics
        self._record(scores)
        if "validation" in scores and (not self.best or scores["validation"] >= self.best["validation"]):
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.task.state_dict().items()}
            self.best = {"validation": scores["validation"], "step": self.done, "weights": weights}
        if not final and (remark := self.task.remark(scores)):
            notice(f"Epoch {self.done // self.per_epoch}: {remark}")
        return metrics

    @property
    def _evaluated(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.done and "loss" not in self.history[-1]

    def save(self, resumable: bool) -> None:
        """Every process moves its next save on: one that is overdue waits for the card after each step."""
        started, training = time.monotonic(), None
        if resumable:
            training = {"step": self.done, "seconds": self.seconds, "history": self.history, "best": self.best}
            training |= self.step.state_dict()
            if self.done == self.total:  # two thirds of the file, and of no more use
                training["optimizers"] = []
        task = self.task
        if self.writes:
            checkpoint = Checkpoint(task.settings, task.schema, task.state_dict(), self.lineage, training, task.trust)
            checkpoint.save(self.run.checkpoint)
        pause = max(task.settings.machine.save_seconds, (time.monotonic() - started) / SAVING_SHARE)
        self.next_save = time.monotonic() + (pause if task.settings.machine.save_seconds else 0)

    def _resume(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.training
        if saved is None:
            raise P2VError(f"{self.run.folder} has lost its results.json. Score its model with p2v eval.")
        self.task.load_state_dict(checkpoint.weights)
        self.step.load_state_dict(saved)
        self.done, self.seconds, self.history, self.best = (saved[k] for k in ("step", "seconds", "history", "best"))
        notice(f"Resuming {self.run.folder} at step {self.done:,} of {self.total:,}.")
