"""A ZeRO-sharded AdamW for any PyTorch module."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch

from zrun import _broadcast, _native, _run_settings, _torch_state, _untrained
from zrun._contents import short_hash
from zrun._gradients import GradientHooks
from zrun._reporting import Error, log
from zrun._weights import SharedWeights, Trained

__all__ = ["Checkpoint", "ZeroAdamW"]

# By the id of a parameter.
_owners: "weakref.WeakValueDictionary[int, ZeroAdamW]" = weakref.WeakValueDictionary()


class _NoState:
    """With an empty dict as `optimizer.state`, resetting the moments would silently do nothing."""

    def refuse(self, *_arguments: Any) -> NoReturn:
        raise Error(
            "no rank holds all of ZeroAdamW's state, so `optimizer.state` has no values; to reset the "
            "moments, make a new optimizer, and to read them, use `zckpt export` on a checkpoint"
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = refuse
    get = pop = clear = update = setdefault = keys = values = items = refuse


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been loaded."""

    step: int
    extra: dict[str, Any]


class ZeroAdamW(torch.optim.Optimizer):  # type: ignore[misc]
    """torch.optim.AdamW and DistributedDataParallel in one, with the state divided among the ranks.

    All ranks start from rank 0's weights, and gradients are averaged over the ranks. Making one is
    collective, as are backward passes and all methods but no_sync. Failures are zrun.Error.

    Args:
        model: On its device, and not wrapped in DistributedDataParallel.
        params: Parameters or groups of them, as for any optimizer; by default all of the model's.
        stage: 1 divides the state; 2 the gradients too.
        state: The type of the moments. With "fp32", bf16 parameters get fp32 master weights.
        offload_state: Keeps a GPU's share of the state in the host's memory.
        broadcast_buffers: As DDP's. If true, all ranks get rank 0's buffers after each backward pass.
        run_settings: What else defines the run, such as its dataset. `resume` refuses a checkpoint that has
            other values, as it does for other frozen weights or other arguments from `lr` to `weight_decay`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        params: Iterable[Any] | None = None,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        stage: Literal[1, 2] = 2,
        state: Literal["fp32", "bf16", "int8"] = "fp32",
        offload_state: bool = False,
        broadcast_buffers: bool = True,
        run_settings: Mapping[str, Any] | None = None,
    ) -> None:
        _check_arguments(model, stage, state)
        self._is_made = False
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(model.parameters() if params is None else params, defaults)
        self._is_made = True
        self._model = model
        self._run_settings = _run_settings.describe_run(model, self.param_groups, run_settings or {})
        tensors = self._find_trained()
        for tensor in tensors:
            if (earlier := _owners.get(id(tensor.parameter))) is not None:
                earlier.close()
        self._weights = SharedWeights(tensors, stage, state, offload_state)
        job = self._weights.job
        # A model without buffers spares every backward pass an exchange.
        shares_buffers = broadcast_buffers and job.ranks > 1 and any(m._buffers for m in model.modules())
        after_pass = (
            functools.partial(_broadcast.copy_buffers, model, job) if shares_buffers else lambda: None
        )
        self._gradients = GradientHooks(self._weights, after_pass)
        self._close = weakref.finalize(self, _close, self._gradients, self._weights)
        self._close.atexit = False  # type: ignore[misc]
        _owners.update({id(tensor.parameter): self for tensor in tensors})
        untrained = {name: p for name, p in model.named_parameters() if id(p) not in _owners}
        _broadcast.copy_at_start(
            model, untrained | dict(model.named_buffers() if shares_buffers else ()), job
        )
        _untrained.note_start(model)
        self._saved_weights = b""

    @property
    def state(self) -> _NoState:
        return _NoState()

    @state.setter
    def state(self, _value: Any) -> None:
        if self._is_made:
            self.state.refuse()

    @property
    def rank(self) -> int:
        return self._weights.job.rank

    @property
    def world_size(self) -> int:
        return self._weights.job.ranks

    @property
    def steps(self) -> int:
        """The calls of step() so far, with those that a loaded checkpoint had seen."""
        return self._weights.native.steps

    def all_gather(self, value: float) -> list[float]:
        """Every rank's number, under any launcher: for a mean loss, or to agree on stopping."""
        return [float(text) for text in self._weights.job.meet("all_gather", repr(float(value)).encode())]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: in stage 1, backward passes inside it send nothing. It never changes the gradient."""
        before, self._gradients.more_follow = self._gradients.more_follow, True
        try:
            yield
        finally:
            self._gradients.more_follow = before

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Returns the gradient's 2-norm, and makes the next step clip it to `max_norm`."""
        if not max_norm > 0:
            raise Error(f"max_norm must be above 0, not {max_norm}; math.inf only measures the norm")
        self._gradients.flush("clip_grad_norm_")
        norm = min(self._weights.native.gradient_norm(), self._gradients.norm_limit)
        if norm > max_norm:
            self._gradients.norm_limit = float(max_norm)
        return torch.tensor(norm, device=self._weights.device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights and clears the gradients. A step whose gradient is not finite is skipped."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        settings = self._settings()
        self._require_no_strays()
        note = [short_hash((settings, self._gradients.norm_limit)).hex(), self._weights.edited()]
        self._require_one_model(self._gradients.flush("step", note))
        self._weights.take_edits(for_step=True)
        if not self._weights.native.step(settings, self._gradients.norm_limit) and self.rank == 0:
            log(f"warning: step {self.steps} was skipped, because its gradient is not finite")
        self._weights.await_update()
        self._gradients.use_up()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, a parameter whose gradient is zero and not None takes part in the next step."""
        self._gradients.clear(set_to_none=set_to_none)

    def close(self) -> None:
        """Frees the state, and leaves an ordinary module. It also happens when the optimizer is deleted."""
        self._close()

    def save(
        self, folder: str | PathLike[str], extra: Mapping[str, Any] | None = None, *, keep: int = 0
    ) -> Path:
        """Writes folder/checkpoint-STEPS, whole or not at all, and returns that path.

        It holds the trained weights, the moments and the groups' settings, and from rank 0 the buffers, the
        modules' extra state, the frozen parameters that have changed, and `extra`. With `keep`, the folder's
        older checkpoints beyond that many are deleted, but never the newest one whose weights have given a
        finite gradient.
        """
        self._gradients.follow_types()
        self._weights.take_edits(for_step=False)
        files: dict[str, bytes] = {}
        with self._weights.job.failing_together("save"):
            if self.rank == 0:
                files = self._files(extra or {})
                if self._saved_weights != (weights := self._weights.fingerprint()):
                    self._saved_weights = weights
                    self._weights.native.note_edit()  # Else saving a step again writes nothing.
        return self._weights.native.save(folder, files, keep)

    def load(self, checkpoint: str | PathLike[str]) -> Checkpoint:
        """Verifies and loads a checkpoint of any number of ranks."""
        stale = self._prepare_to_load("load")
        return self._restore(self._weights.native.load(checkpoint, False) or {}, stale)

    def resume(self, folder: str | PathLike[str]) -> Checkpoint | None:
        """Loads the newest checkpoint in `folder` that verifies, unless it is of another run.

        Returns None if there is no checkpoint at all.
        """
        stale = self._prepare_to_load("resume")
        files = self._weights.native.load(folder, True)
        return None if files is None else self._restore(files, stale)

    def state_dict(self) -> NoReturn:
        raise Error("no rank holds all of ZeroAdamW's state; write it with optimizer.save(folder)")

    def load_state_dict(self, state_dict: Any) -> NoReturn:
        raise Error("no rank holds all of ZeroAdamW's state; read it with optimizer.load(checkpoint)")

    def __getstate__(self) -> NoReturn:
        self.state_dict()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_made:
            raise Error("ZeroAdamW cannot take more parameters; give it all groups at the start")
        super().add_param_group(param_group)

    def _files(self, extra: Mapping[str, Any]) -> dict[str, bytes]:
        changed = _untrained.changed_parameters(self._model, _owners)
        self._set_run_settings(saved=changed)
        files = _torch_state.pack(self._model, changed, self.param_groups, extra)
        if len(self._weights.tensors) == len(list(self._model.parameters())):
            files |= _torch_state.transformers_config(self._model)
        return files

    def _set_run_settings(self, saved: Container[str] = ()) -> None:
        """`saved` names the frozen parameters that the checkpoint will hold."""
        frozen = _untrained.first_fingerprints(self._model, _owners)
        left_out = {name: fingerprint for name, fingerprint in frozen.items() if name not in saved}
        self._weights.native.set_run_settings(self._run_settings | _run_settings.describe_frozen(left_out))

    def _prepare_to_load(self, call: str) -> set[str]:
        """Returns the names of the untrained parameters that this run's steps have changed."""
        self._weights.job.meet(call)
        self._gradients.follow_types()
        self._weights.take_back_memory()
        self._set_run_settings()
        return set(_untrained.changed_parameters(self._model, _owners)) if self.steps > 0 else set()

    def _restore(self, files: dict[str, bytes], stale: set[str]) -> Checkpoint:
        self._weights.await_update()
        self.zero_grad()
        extra = {}
        with self._weights.job.failing_together("load"):
            if _torch_state.FILE_NAME in files:  # zrun's and DeepSpeed's own checkpoints have none.
                extra = _torch_state.unpack(
                    files, self._model, self.param_groups, self._weights.device, stale
                )
        return Checkpoint(self.steps, extra)

    def _require_one_model(self, notes: list[Any]) -> None:
        """Under DDP such ranks would drift apart. Here each would update its share in its own way."""
        settings, edited = zip(*notes, strict=True)
        if len(set(settings)) > 1:
            raise Error(
                "the ranks have different learning rates, max_norm or other settings; give all the same, and "
                "feed a scheduler such as ReduceLROnPlateau the mean of optimizer.all_gather(loss)"
            )
        if self.world_size > 1 and any(edited):
            self._weights.require_equal_on_all_ranks(sorted(set().union(*edited)))

    def _find_trained(self) -> list[Trained]:
        """In the model's order, which is about the reverse of that in which their gradients come."""
        wanted = {parameter for group in self.param_groups for parameter in group["params"]}
        if wanted - set(self._model.parameters()):
            raise Error(
                "a parameter is not the model's, so it has no name; put both in a torch.nn.ModuleDict"
            )
        ignored = _broadcast.ignored_by_ddp(self._model)
        for name, parameter in self._model.named_parameters():
            if name in ignored and parameter in wanted and parameter.requires_grad:
                raise Error(
                    f"{name} is in _ddp_params_and_buffers_to_ignore, but ZeroAdamW cannot keep a different "
                    "parameter on each rank; take it off that list, or freeze it"
                )
        tensors = [
            Trained(_untrained.plain_name(name), parameter)
            for name, parameter in self._model.named_parameters()
            if parameter in wanted and parameter.requires_grad and parameter.numel() > 0
        ]
        if not tensors:
            raise Error("no parameter requires a gradient, so there is nothing to train")
        return tensors

    def _require_no_strays(self) -> None:
        """Nothing would average or save them."""
        for name, parameter in self._model.named_parameters():
            if parameter.grad is not None and parameter.numel() > 0 and id(parameter) not in _owners:
                raise Error(
                    f"{name} has a gradient, but no ZeroAdamW trains it: it was left out of `params`, or was "
                    "frozen or another object when the optimizer was made; freeze it, or make the optimizer "
                    "while it requires a gradient"
                )

    def _settings(self) -> list[tuple[float, ...]]:
        by_parameter: dict[torch.Tensor, tuple[float, ...]] = {}
        for group in self.param_groups:
            if refused := [key for key in ("amsgrad", "maximize") if group.get(key)]:
                raise Error(f"ZeroAdamW has no {refused[0]}; take it out of the parameter group")
            if not group.get("decoupled_weight_decay", True):
                raise Error("ZeroAdamW's weight decay is decoupled; take that key out of the parameter group")
            values = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            by_parameter |= dict.fromkeys(group["params"], tuple(map(float, values)))
        for tensor in self._weights.tensors:
            if tensor.parameter not in by_parameter:
                raise Error(f"{tensor.name} has left its group; put it back, and call requires_grad_(False)")
        return [by_parameter[tensor.parameter] for tensor in self._weights.tensors]


def _check_arguments(model: Any, stage: int, state: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error("ZeroAdamW takes the module first: ZeroAdamW(model), or ZeroAdamW(model, groups)")
    if any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise Error(
            "ZeroAdamW reduces the gradients itself; do not wrap the model in DistributedDataParallel"
        )
    if stage not in (1, 2):
        raise Error(f"stage is 1 or 2, not {stage!r}")
    if state not in _native.StatePrecision.__members__:
        raise Error(f"state is 'fp32', 'bf16' or 'int8', not {state!r}")


def _close(gradients: GradientHooks, weights: SharedWeights) -> None:
    for tensor in weights.tensors:
        _owners.pop(id(tensor.parameter), None)
    with contextlib.suppress(Error):  # The interpreter's end has closed it.
        gradients.close()
        weights.close()
