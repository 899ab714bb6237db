"""Hands gradients to the library while the backward pass makes them."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import torch

from zrun._backward import BackwardEnd
from zrun._reporting import OUT_OF_STEP, Error
from zrun._stand_ins import StandIns, own_gradient
from zrun._weights import SharedWeights, Trained, as_capsule

UNEVEN_RESET = f"only some ranks have reset their gradients since the last step; {OUT_OF_STEP}"

_open_hooks: list["GradientHooks"] = []  # The oldest first.


def _end_all_passes() -> None:
    for feed in list(_open_hooks):
        feed.end_backward()


def _has_other_hooks(tensor: Trained) -> bool:
    return len(tensor.parameter._post_accumulate_grad_hooks or ()) > 1


class GradientHooks:
    """Every backward pass sends every unit once, the last first, so all ranks make the same calls.

    A unit is ready when it has the gradients that it had in the pass before. It goes when the next gradient
    arrives, by which time the program's hooks have run. That moment may differ between ranks, so of several
    optimizers only the oldest sends before the end of the pass. A gradient that comes later waits for
    flush(), and so does one with a post-accumulate hook, which must see the sum of all passes.
    """

    def __init__(self, weights: SharedWeights, after_synced_pass: Callable[[], None]) -> None:
        self.more_follow = False
        self.norm_limit = math.inf  # Finite only if the gradient so far exceeds it.
        self._weights = weights
        self._after_synced_pass = after_synced_pass
        self._stand_ins = StandIns()
        self._seen = set(weights.tensors)
        self._awaited: list[set[Trained]] = []  # For each unit that the pass has yet to send.
        self._in_backward = False
        self._end: BackwardEnd | None = None
        self._passes = 0  # The backward passes since the last step.
        self._has_sent = False
        self._has_synced = False  # DDP would have averaged `.grad` by now.
        self._before_hooks: dict[Trained, torch.Tensor] = {}
        self._used: set[Trained] = set()  # In torch, their `.grad` would not be None.
        self._zeroed: set[Trained] = set()  # These take part in the step even if no pass reaches them.
        self._hooks = []
        self._own_hook_ids: dict[Trained, int] = {}
        for unit, members in enumerate(weights.units):
            for tensor in members:
                # Without this mark, torch warns of the hook whenever the model is pickled.
                hook = torch.utils.hooks.unserializable_hook(functools.partial(self._before_gradient, tensor))
                before = tensor.parameter.register_hook(hook)
                after = tensor.parameter.register_post_accumulate_grad_hook(
                    functools.partial(self._on_gradient, unit, tensor)
                )
                self._hooks += [before, after]
                self._own_hook_ids[tensor] = after.id
        _open_hooks.append(self)

    def flush(self, call: str, note: object = None) -> list[Any]:
        """Collective. Sends what any rank still holds, and returns every rank's `note`, a JSON value."""
        self._catch_up(is_over=True)
        left = [
            unit
            for unit, members in enumerate(self._weights.units)
            if any(self._stand_ins.has_local(tensor) or tensor in self._zeroed for tensor in members)
        ]
        answers = self._weights.job.meet(call, json.dumps([self._passes, left, note]).encode())
        passes, units, notes = zip(*map(json.loads, answers), strict=True)
        if len(set(passes)) > 1:
            raise Error(UNEVEN_RESET)
        for unit in sorted(set().union(*units), reverse=True):
            self._require_unclipped()
            self.follow_types()
            self._send(unit, holds_back=False)
        self._cover_all()
        return list(notes)

    def follow_types(self) -> None:
        if not self._has_sent:
            self._weights.follow_types()

    def use_up(self) -> None:
        """Clears the gradient after a step."""
        self._zeroed.clear()
        self._discard()
        for tensor in self._weights.tensors:
            tensor.parameter.grad = None

    def clear(self, *, set_to_none: bool) -> None:
        if self._in_backward:
            self._finish_failed_pass(was_reset=True)
        self._used |= set(filter(self._stand_ins.has_local, self._weights.tensors))
        self.use_up()
        if set_to_none:
            self._used.clear()
        self._zeroed = set(self._used)

    def close(self) -> None:
        _open_hooks.remove(self)
        for hook in self._hooks:
            hook.remove()
        for tensors in (self._seen, self._awaited, self._used, self._own_hook_ids):
            tensors.clear()
        self._in_backward = False
        self.use_up()

    def end_backward(self) -> None:
        if not self._in_backward:  # torch.autograd.grad ends here too, and has accumulated nothing.
            self._cover_all()
            return
        while self._awaited:
            self._send_next()
        self._in_backward = False
        self._require_only_masks()
        self._cover_all()
        if not self.more_follow:
            self._has_synced = True
            self._after_synced_pass()

    def _before_gradient(self, tensor: Trained, _gradient: torch.Tensor) -> None:
        if self._end is None or not self._end.is_of_current_graph():
            self._catch_up(is_over=self._end is None or not self._end.is_pending())
            self._end = BackwardEnd(_end_all_passes)
        while self is _open_hooks[0] and self._awaited and not self._awaited[-1]:
            self._send_next()
        self._stand_ins.uncover(tensor)
        if self._hooks_see_other_values(tensor):  # Ours must run first, to see what they change.
            hooks = tensor.parameter._post_accumulate_grad_hooks
            for key in [key for key in hooks if key != self._own_hook_ids[tensor]]:
                hooks[key] = hooks.pop(key)

    def _on_gradient(self, unit: int, tensor: Trained, parameter: torch.Tensor) -> None:
        self._stand_ins.note_arrival(tensor)
        if not self._in_backward:
            self._require_unclipped()
            self._in_backward = True
            self._passes += 1
            self._awaited = [
                {member for member in members if member in self._seen and member.parameter.requires_grad}
                for members in self._weights.units
            ]
            self._seen = set()
        self._seen.add(tensor)
        if unit < len(self._awaited):
            self._awaited[unit].discard(tensor)
        if self._hooks_see_other_values(tensor) and parameter.grad is not None:
            self._before_hooks[tensor] = parameter.grad.to_dense().clone()

    def _hooks_see_other_values(self, tensor: Trained) -> bool:
        """Under DDP they would see the earlier passes' mean over the ranks, and here this rank's part."""
        return self._has_synced and self._weights.job.ranks > 1 and _has_other_hooks(tensor)

    def _require_only_masks(self) -> None:
        """Zeroing fixed elements has the same effect before and after averaging."""
        before_hooks, self._before_hooks = self._before_hooks, {}
        for tensor, before in before_hooks.items():
            gradient = own_gradient(tensor)
            after = before if gradient is None else gradient.to_dense()
            if ((after != before) & (after != 0) & before.isfinite()).any():
                raise Error(
                    f"a post-accumulate hook changes the gradient of {tensor.name}, whose earlier passes no "
                    "rank has the mean of; run all passes but the last inside optimizer.no_sync(), or use "
                    "register_hook"
                )

    def _require_unclipped(self) -> None:
        if self.norm_limit < math.inf:
            raise Error(
                "ZeroAdamW cannot add to a gradient that clip_grad_norm_ has clipped; clip once, after the "
                "last backward pass of the step"
            )

    def _catch_up(self, *, is_over: bool) -> None:
        """Notices a pass that has raised, or a module's zero_grad(), since the last gradient."""
        if not (is_over or self._stand_ins.is_any_missing()):
            return
        was_reset = self._stand_ins.were_reset()
        if self._in_backward:
            was_reset = self._finish_failed_pass(was_reset)
        if was_reset:
            self._used.clear()
            self._zeroed.clear()
            self._discard()
        self._cover_all()

    def _finish_failed_pass(self, was_reset: bool | None) -> bool:
        """Ranks may have failed at different units, so all make the calls that are left, with no gradients.

        Returns whether the gradient was reset, which a rank that had sent nothing learns from the others.
        """
        self._in_backward = False
        self._passes -= 1
        self._before_hooks.clear()
        while self._awaited:
            unit = self._next_unit()
            self._add(unit, [None] * len(self._weights.units[unit]))
        answers = self._weights.job.meet("backward_that_raised", json.dumps(was_reset).encode())
        verdicts = set(map(json.loads, answers))
        if {True, False} <= verdicts:
            raise Error(UNEVEN_RESET)
        return True in verdicts

    def _discard(self) -> None:
        self.norm_limit = math.inf
        self._passes = 0
        self._has_sent = self._has_synced = False
        self._stand_ins = StandIns()
        self._weights.native.discard_gradients()

    def _cover_all(self) -> None:
        if self._has_sent:
            self._stand_ins.cover(self._weights.tensors)

    def _next_unit(self) -> int:
        if len(self._awaited) == len(self._weights.units):
            self.follow_types()
            self._weights.job.announce_backward()
        self._awaited.pop()
        return len(self._awaited)

    def _send_next(self) -> None:
        self._send(self._next_unit(), holds_back=True)

    def _send(self, unit: int, *, holds_back: bool) -> None:
        members = self._weights.units[unit]
        held = set(filter(_has_other_hooks, members)) if holds_back else set()
        gradients = []
        for tensor in members:
            gradient = None if tensor in held else self._stand_ins.take_local(tensor)
            if gradient is None and tensor in self._zeroed:
                gradient = torch.zeros_like(tensor.weights)
            if gradient is not None:
                self._used.add(tensor)
                self._zeroed.discard(tensor)
            gradients.append(None if gradient is None else as_capsule(gradient))
        self._add(unit, gradients)
        self._stand_ins.cover(tensor for tensor in members if tensor not in held)

    def _add(self, unit: int, gradients: list[object]) -> None:
        self._weights.native.add_gradients(unit, gradients, 1 / self._weights.job.ranks, self.more_follow)
        self._has_sent = True
