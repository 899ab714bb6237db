"""Fills `.grad` while the gradient is elsewhere, so that using or resetting it is noticed."""

from collections.abc import Iterable
from typing import Any

import torch

from zrun._reporting import Error
from zrun._weights import Trained


class ShardedGradient(torch.Tensor):  # type: ignore[misc]
    """Stands in `.grad` until the step. With None there, clip_grad_norm_ would silently do nothing."""

    @classmethod
    def __torch_function__(cls, *_arguments: Any, **_options: Any) -> Any:
        raise Error(
            "ZeroAdamW has divided the gradients among the ranks, so `.grad` has no values; call "
            "optimizer.clip_grad_norm_(max_norm), which also returns their norm, and optimizer.zero_grad()"
        )

    def __repr__(self) -> str:
        return "ShardedGradient()"


def own_gradient(tensor: Trained) -> torch.Tensor | None:
    gradient = tensor.parameter.grad
    return None if isinstance(gradient, ShardedGradient) else gradient


def _has_stand_in(tensor: Trained) -> bool:
    return isinstance(tensor.parameter.grad, ShardedGradient)


class StandIns:
    """The placeholders in `.grad` for one gradient, from its first pass until it is used or reset."""

    def __init__(self) -> None:
        self._covered: dict[Trained, torch.Tensor | None] = {}  # With this rank's part that is not yet sent.
        self._uncovered: dict[Trained, bool] = {}  # With whether the pass has filled `.grad` since.

    def cover(self, tensors: Iterable[Trained]) -> None:
        for tensor in tensors:
            if tensor not in self._covered:
                parameter = tensor.parameter
                self._covered[tensor] = own_gradient(tensor)
                self._uncovered.pop(tensor, None)
                parameter.grad = parameter.new_empty(()).expand(parameter.shape).as_subclass(ShardedGradient)

    def uncover(self, tensor: Trained) -> None:
        """Lets autograd accumulate into `.grad`."""
        if tensor in self._covered:
            tensor.parameter.grad = self._covered.pop(tensor)
            self._uncovered[tensor] = False

    def note_arrival(self, tensor: Trained) -> None:
        if tensor in self._uncovered:
            self._uncovered[tensor] = tensor.parameter.grad is not None

    def has_local(self, tensor: Trained) -> bool:
        return self._covered.get(tensor) is not None or own_gradient(tensor) is not None

    def take_local(self, tensor: Trained) -> torch.Tensor | None:
        """Removes this rank's unsent gradient, and returns it."""
        if tensor in self._covered:
            gradient, self._covered[tensor] = self._covered[tensor], None
        else:
            gradient, tensor.parameter.grad = own_gradient(tensor), None
        return gradient

    def is_any_missing(self) -> bool:
        return not all(map(_has_stand_in, self._covered))

    def were_reset(self) -> bool | None:
        """Whether the program has reset every `.grad`, or None if there is no stand-in to tell by."""
        is_reset = {tensor: not _has_stand_in(tensor) for tensor in self._covered}
        is_reset |= {
            tensor: tensor.parameter.grad is None for tensor, full in self._uncovered.items() if full
        }
        if self._uncovered and not is_reset:
            raise Error(
                "a backward pass has raised, and ZeroAdamW cannot tell whether the gradient of the passes "
                "before it still counts; call optimizer.zero_grad()"
            )
        reset = [tensor for tensor in is_reset if is_reset[tensor]]
        if 0 < len(reset) < len(is_reset):
            raise Error(
                f"the gradient of {reset[0].name} has been summed over the ranks, and cannot be reset or "
                "replaced on its own; call requires_grad_(False) before the forward pass, or register a hook"
            )
        return bool(reset) if is_reset else None
