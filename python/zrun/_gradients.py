"""Hands gradients to the library while the backward pass makes them."""

import functools
import math
from typing import Any

import torch

from zrun._reporting import Error
from zrun._weights import SharedWeights, Trained, as_capsule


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


def _has_own_gradient(tensor: Trained) -> bool:
    gradient = tensor.parameter.grad
    return gradient is not None and not isinstance(gradient, ShardedGradient)


_open_feeds: list["GradientFeed"] = []  # The oldest first.


def _call_at_end_of_backward() -> None:
    torch.autograd.Variable._execution_engine.queue_callback(_on_end_of_graph)


def _on_end_of_graph() -> None:
    # Reentrant checkpointing runs a backward pass inside a node of the outer one.
    outer = torch._C._current_autograd_node()
    following = [node for node, _ in outer.next_functions if node is not None] if outer else []
    if not following:
        for feed in list(_open_feeds):
            feed.end_backward()
        return

    def go_on_in_outer_graph(_gradients: object) -> None:
        hook.remove()
        _call_at_end_of_backward()

    hook = following[0].register_prehook(go_on_in_outer_graph)


class GradientFeed:
    """Every backward pass sends every unit once, the last first, so all ranks make the same calls.

    A unit goes as soon as it has the gradients that it had in the pass before. One that comes later stays in
    `.grad`, for the next pass or for flush(). That moment may differ between ranks, so of several optimizers
    only the oldest sends before the end of the pass.
    """

    def __init__(self, weights: SharedWeights) -> None:
        self.more_follow = False
        self.norm_limit = math.inf  # Of the gradient so far.
        self._weights = weights
        self._seen = set(weights.tensors)
        self._awaited: list[set[Trained]] = []  # For each unit that the pass has yet to send.
        self._in_backward = False
        self._has_sent = False
        self._with_stand_ins: list[Trained] = []
        self._hooks = []
        for unit, members in enumerate(weights.units):
            for tensor in members:
                on_gradient = functools.partial(self._on_gradient, unit, tensor)
                self._hooks.append(tensor.parameter.register_hook(self._before_gradient))
                self._hooks.append(tensor.parameter.register_post_accumulate_grad_hook(on_gradient))
        _open_feeds.append(self)

    def flush(self, call: str) -> None:
        """Collective. Sends what is still in `.grad` on any rank."""
        self.end_backward()
        self._remove_stand_ins()
        has_more = any(map(_has_own_gradient, self._weights.tensors))
        if any(self._weights.job.meet(call, b"more" if has_more else b"")):
            for unit in reversed(range(len(self._weights.units))):
                self._send(unit)

    def clear(self) -> None:
        self._in_backward = False
        self._with_stand_ins = []
        for tensor in self._weights.tensors:
            tensor.parameter.grad = None
        self._discard()

    def close(self) -> None:
        _open_feeds.remove(self)
        for hook in self._hooks:
            hook.remove()
        self._seen.clear()
        self._awaited.clear()
        self.clear()

    def end_backward(self) -> None:
        if self._in_backward:
            self._in_backward = False
            while self._awaited:
                self._send_next()
        if self._has_sent and not self._with_stand_ins:
            self._with_stand_ins = [
                tensor for tensor in self._weights.tensors if tensor.parameter.grad is None
            ]
            for parameter in (tensor.parameter for tensor in self._with_stand_ins):
                parameter.grad = parameter.new_empty(()).expand(parameter.shape).as_subclass(ShardedGradient)

    def _discard(self) -> None:
        self.norm_limit = math.inf
        self._has_sent = False
        self._weights.native.discard_gradients()

    def _before_gradient(self, _gradient: torch.Tensor) -> None:
        if self._with_stand_ins:
            self._remove_stand_ins()
            _call_at_end_of_backward()  # torch.autograd.grad comes here too, and accumulates nothing.

    def _on_gradient(self, unit: int, tensor: Trained, _parameter: torch.Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._awaited = [
                {member for member in members if member in self._seen and member.parameter.requires_grad}
                for members in self._weights.units
            ]
            self._seen = set()
            _call_at_end_of_backward()
        self._seen.add(tensor)
        if unit < len(self._awaited):
            self._awaited[unit].discard(tensor)
        while self is _open_feeds[0] and self._awaited and not self._awaited[-1]:
            self._send_next()

    def _send_next(self) -> None:
        if len(self._awaited) == len(self._weights.units):
            self._weights.job.announce_backward()
        self._awaited.pop()
        self._send(len(self._awaited))

    def _send(self, unit: int) -> None:
        members = self._weights.units[unit]
        gradients = [
            as_capsule(tensor.parameter.grad) if _has_own_gradient(tensor) else None for tensor in members
        ]
        self._weights.native.add_gradients(unit, gradients, 1 / self._weights.job.ranks, self.more_follow)
        self._has_sent = True
        for tensor in members:
            tensor.parameter.grad = None

    def _remove_stand_ins(self) -> None:
        tensors = self._with_stand_ins
        lost = [tensor for tensor in tensors if not isinstance(tensor.parameter.grad, ShardedGradient)]
        if lost and len(lost) < len(tensors):
            raise Error(
                f"the gradient of {lost[0].name} has been summed over the ranks, and cannot be reset or "
                "replaced on its own; call requires_grad_(False) before the forward pass, or register a hook"
            )
        self._with_stand_ins = []
        if lost:  # The program has called the module's zero_grad().
            self._discard()
        else:
            for tensor in tensors:
                tensor.parameter.grad = None
