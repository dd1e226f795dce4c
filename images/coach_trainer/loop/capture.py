"""Compiles the model's training passes, and goes on eagerly where that fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from coach_pipeline.contract.events import Event, Warned


class Capture:
    """Only `model.forward` and its backward pass: loading and matching differ at every step."""

    def __init__(self, model: nn.Module, cuda_graphs: bool, emit: Callable[[Event], None]) -> None:
        self._model, self._eager, self._emit = model, model.forward, emit
        self._mode = "reduce-overhead" if cuda_graphs else None
        self._compiled: Callable[..., Any] | None = None
        self.is_captured = False  # True once a compiled pass has really run.
        self.failures = 0
        self.last_failure: str | None = None

    def start(self) -> None:
        """Compile afresh, at the next step."""
        torch.compiler.reset()
        self._compiled, self.is_captured = None, False
        self._model.forward = self._forward

    def end(self) -> None:
        self._model.forward = self._eager

    def _forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self._model.training:
            try:
                output = (self._compiled or self._compile())(*arguments, **keywords)
            except Exception as error:
                self.end()
                output = self._eager(*arguments, **keywords)  # Raises if the fault is the model's.
                self._report(error)
            else:
                self.is_captured = True
            return output
        return self._eager(*arguments, **keywords)

    def _compile(self) -> Callable[..., Any]:
        from torch._functorch import config

        # Otherwise the backward pass compiles at its first call, too late to fall back.
        config.force_non_lazy_backward_lowering = True
        self._compiled = torch.compile(self._eager, mode=self._mode)
        return self._compiled

    def _report(self, error: Exception) -> None:
        self.is_captured = False
        self.failures += 1
        self.last_failure = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        message = f"Capture failed ({self.failures} so far), so steps run eagerly. "
        self._emit(Warned(message=message + self.last_failure))

    def state_dict(self) -> dict[str, Any]:
        return {"failures": self.failures, "last_failure": self.last_failure}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.failures, self.last_failure = state["failures"], state["last_failure"]
