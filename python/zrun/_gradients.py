"""Hands gradients to the library while the backward pass makes them."""

import functools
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


class GradientFeed:
    """Every backward pass sends every unit once, the last first, so all ranks make the same calls.

    A unit goes as soon as it has the gradients that it had in the pass before. One that comes later stays in
    `.grad`, for the next pass or for flush().
    """

    def __init__(self, weights: SharedWeights) -> None:
        self.more_follow = False
        self._weights = weights
        self._seen = set(weights.tensors)
        self._awaited: list[set[Trained]] = []  # For each unit that the pass has yet to send.
        self._in_backward = False
        self._has_stand_ins = False
        self._hooks = []
        for unit, members in enumerate(weights.units):
            for tensor in members:
                on_gradient = functools.partial(self._on_gradient, unit, tensor)
                self._hooks.append(tensor.parameter.register_hook(lambda _: self._remove_stand_ins()))
                self._hooks.append(tensor.parameter.register_post_accumulate_grad_hook(on_gradient))

    def flush(self) -> None:
        """Collective. Sends what is still in `.grad` on any rank."""
        self._remove_stand_ins()
        self._end_backward()
        has_more = any(map(_has_own_gradient, self._weights.tensors))
        if any(self._weights.job.exchange(b"more" if has_more else b"")):
            for unit in reversed(range(len(self._weights.units))):
                self._send(unit)
        self._place_stand_ins()

    def clear(self) -> None:
        self._in_backward = self._has_stand_ins = False
        for tensor in self._weights.tensors:
            tensor.parameter.grad = None
        self._weights.native.discard_gradients()

    def close(self) -> None:
        self.clear()
        for hook in self._hooks:
            hook.remove()
        self._seen.clear()
        self._awaited.clear()

    def _on_gradient(self, unit: int, tensor: Trained, _parameter: torch.Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._awaited = [
                {member for member in members if member in self._seen and member.parameter.requires_grad}
                for members in self._weights.units
            ]
            self._seen = set()
            self._call_at_end_of_backward()
        self._seen.add(tensor)
        if unit < len(self._awaited):
            self._awaited[unit].discard(tensor)
        while self._awaited and not self._awaited[-1]:
            self._send_next()

    def _call_at_end_of_backward(self, *_gradients: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._on_end_of_graph)

    def _on_end_of_graph(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of the outer one.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node is not None] if outer else []
        if not following:
            self._end_backward()
            return

        def go_on_in_outer_graph(_gradients: object) -> None:
            hook.remove()
            self._call_at_end_of_backward()

        hook = following[0].register_prehook(go_on_in_outer_graph)

    def _end_backward(self) -> None:
        if not self._in_backward:
            return
        self._in_backward = False
        while self._awaited:
            self._send_next()
        self._place_stand_ins()

    def _send_next(self) -> None:
        self._awaited.pop()
        self._send(len(self._awaited))

    def _send(self, unit: int) -> None:
        members = self._weights.units[unit]
        gradients = [
            as_capsule(tensor.parameter.grad) if _has_own_gradient(tensor) else None for tensor in members
        ]
        self._weights.native.add_gradients(unit, gradients, 1 / self._weights.job.ranks, self.more_follow)
        for tensor in members:
            tensor.parameter.grad = None

    def _place_stand_ins(self) -> None:
        for tensor in self._weights.tensors:
            parameter = tensor.parameter
            if parameter.grad is None:
                parameter.grad = parameter.new_empty(()).expand(parameter.shape).as_subclass(ShardedGradient)
                self._has_stand_ins = True

    def _remove_stand_ins(self) -> None:
        if not self._has_stand_ins:
            return
        self._has_stand_ins = False
        parameters = (tensor.parameter for tensor in self._weights.tensors)
        holders = [parameter for parameter in parameters if isinstance(parameter.grad, ShardedGradient)]
        if not holders:  # The program has called the module's zero_grad().
            self._weights.native.discard_gradients()
        for parameter in holders:
            parameter.grad = None
