"""A task file that gives a model, batches and a loss. The leader and the workers both build it."""

import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from torch import nn

from potluck.jobs.pytorch import IMPORT_SEED, build_module, seed_everything
from potluck.jobs.task import TaskError, TaskSource, load_task

T = TypeVar("T")


class TaskRunner:
    """Loads a training task file and builds its model.

    The task's code runs on one thread of its own, so that a hang can be reported with its stack.
    """

    def __init__(self, source: TaskSource, may_run_code: bool, seed: int, timeout_s: float) -> None:
        self._source, self._timeout_s = source, timeout_s
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        seed_everything(IMPORT_SEED)
        self.code = self.run(lambda: load_task(source, may_run_code=may_run_code))
        self.code.require("build()", "batches(seed)", "loss(model, batch)")
        self.model = self.run(lambda: self._build(seed))

    def run(self, call: Callable[[], T]) -> T:
        result: Future[T] = Future()
        self._calls.put((call, result))
        try:
            return result.result(self._timeout_s)
        except TimeoutError:
            stack = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
            lines = traceback.format_list([f for f in stack if f.filename == self._source.path])
            raise TaskError(
                f"{self._source.path} made no progress in {self._timeout_s:g} s. "
                f"If it needs longer, raise --step-timeout. It was at:\n{''.join(lines).rstrip()}"
            ) from None

    def close(self) -> None:
        """Frees the model, which its idle thread would otherwise keep."""
        del self.model

    def _build(self, seed: int) -> nn.Module:
        seed_everything(seed)
        model = build_module(self.code)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise TaskError(
                f"The model of {self.code.name} has lazy layers. Run it once within build()."
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise TaskError(
                f"The model of {self.code.name} has nothing to train. "
                "Give it a parameter that requires a gradient."
            )
        return model

    def _serve(self) -> None:
        while True:
            call, result = self._calls.get()
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
            del call, result  # An idle thread would otherwise keep them alive.
