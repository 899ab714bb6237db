"""Moves a module's parameters into the library's memory, and keeps the two in step."""

import collections
import itertools
from dataclasses import dataclass

import torch
from torch.utils.dlpack import to_dlpack

from zrun import _job, _native
from zrun._contents import fingerprint, short_hash
from zrun._reporting import Error

# A GPU needs larger units, to hide the latency of each collective.
UNIT_ELEMENTS = {"cpu": 2**21, "cuda": 2**24}
CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # Older releases of PyTorch cannot.


@dataclass(eq=False, repr=False)
class Trained:
    """The parameter is a view of the library's weights if it can be. Otherwise each step copies both ways."""

    name: str
    parameter: torch.Tensor
    # In the library. The program never gets this storage object, because share_memory_() would redirect it.
    weights: torch.Tensor = None
    lent: torch.UntypedStorage | None = None  # The program's own handle on the same memory.
    stamp: tuple[int, int] = (0, 0)  # Of the parameter after the last update.

    def is_in_place(self) -> bool:
        parameter, weights = self.parameter, self.weights
        return bool(
            parameter.data_ptr() == weights.data_ptr()
            and (parameter.dtype, parameter.shape) == (weights.dtype, weights.shape)
            and parameter.is_contiguous()
        )

    def current_stamp(self) -> tuple[int, int]:
        return self.parameter._version, self.parameter.data_ptr()


def as_capsule(tensor: torch.Tensor) -> object:
    """Copies only what the library cannot read as it is."""
    dense = tensor.detach().to_dense() if tensor.layout != torch.strided else tensor.detach()
    return to_dlpack((dense.float() if dense.dtype == torch.float16 else dense).contiguous())


def _only_device(tensors: list[Trained]) -> torch.device:
    device = tensors[0].parameter.device
    for tensor in tensors:
        parameter = tensor.parameter
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Error(f"{tensor.name} is {parameter.dtype}; convert it to float32, bfloat16 or float16")
        if parameter.device != device or device.type not in UNIT_ELEMENTS:
            raise Error(
                f"{tensor.name} is on {parameter.device}; put all of a rank's trained parameters on the CPU "
                "or on one CUDA device before you make the optimizer"
            )
        if type(parameter.data) is not torch.Tensor or parameter.layout != torch.strided:
            raise Error(f"{tensor.name} is not a plain, dense tensor; take the model out of FSDP or the like")
    return device


def _require_separate(tensors: list[Trained]) -> None:
    for first, second in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.parameter.data_ptr())):
        size = first.parameter.nbytes if first.parameter.is_contiguous() else 1
        if second.parameter.data_ptr() < first.parameter.data_ptr() + size:
            raise Error(
                f"{first.name} and {second.name} share their data; tie them by using one Parameter for both"
            )


def _tensors_using(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # The Python object counts too.


def _move_in_unless_watched(tensors: list[Trained]) -> None:
    """A parameter keeps its memory while a view or another process uses that, so they see the updates."""
    storages = {tensor: tensor.parameter.untyped_storage() for tensor in tensors}
    own_uses = collections.Counter(storage._cdata for storage in storages.values())
    unwatched = [
        tensor
        for tensor, storage in storages.items()
        if _tensors_using(storage) <= own_uses[storage._cdata]
        and not (storage.device.type == "cpu" and storage.is_shared())
    ]
    for tensor in unwatched:
        tensor.parameter.data = torch.from_dlpack(to_dlpack(tensor.weights)).view(tensor.weights.shape)
        tensor.lent = tensor.parameter.untyped_storage()


def _take_back_memory(tensor: Trained) -> None:
    """Gives the program's views of the library's memory a copy of their own, which updates do not reach."""
    lent = tensor.lent
    if lent is not None and lent.data_ptr() == tensor.weights.data_ptr() and _tensors_using(lent) > 0:
        if not CAN_MOVE_STORAGE:
            raise Error(
                f"the data of {tensor.name} was replaced, but the old data is still in use; put it back "
                "first, or change it with copy_()"
            )
        lent.earlier_memory = lent.clone()  # A NumPy array may still point there, so it must stay allocated.
        lent._swap_data_ptr_(lent.earlier_memory)
    tensor.lent = None


def _into_units(tensors: list[Trained], limit: int) -> list[list[Trained]]:
    units: list[list[Trained]] = []
    elements = limit
    for tensor in tensors:
        elements += tensor.parameter.numel()
        if elements > limit:
            units.append([])
            elements = tensor.parameter.numel()
        units[-1].append(tensor)
    return units


class SharedWeights:
    def __init__(self, tensors: list[Trained], stage: int, state: str, offload_state: bool) -> None:
        self.tensors = tensors
        self.device = _only_device(tensors)
        _require_separate(tensors)
        self.units = _into_units(tensors, UNIT_ELEMENTS[self.device.type])
        self.job = _job.join()
        self._options = stage, state, offload_state
        self._start()
        self.await_update()

    @property
    def native(self) -> _native.Optimizer:
        """The library's optimizer, on the caller's stream."""
        if self.device.type == "cuda":
            self._native.use_stream(torch.cuda.current_stream(self.device).cuda_stream)
        return self._native

    def follow_types(self) -> None:
        """Collective, and only while the library has no gradient.

        torch's AdamW makes its state at the first step, in the type that the parameters have by then.
        """
        converted = [tensor for tensor in self.tensors if tensor.parameter.dtype != tensor.weights.dtype]
        self._require_same_places(converted)
        if self._native.steps == 0 and any(map(self._is_too_wide, converted)):
            self._stop()
            self._start()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def take_edits(self, *, for_step: bool) -> None:
        """The library sees what the program writes into its memory. This brings in what lies elsewhere."""
        elsewhere = self.take_back_memory()
        if elsewhere and for_step:
            _require_separate(self.tensors)
        for tensor in elsewhere:
            parameter, weights = tensor.parameter, tensor.weights
            if self._is_too_wide(tensor) and (for_step or (parameter.to(weights.dtype) != parameter).any()):
                raise Error(
                    f"{tensor.name} has become {parameter.dtype}, but its optimizer state is that of "
                    f"{weights.dtype}; convert it back, or convert the model before the first step or resume"
                )
            if parameter.dtype == weights.dtype:
                weights.copy_(parameter)
            else:
                weights.copy_(torch.where(parameter == weights.to(parameter.dtype), weights, parameter))

    def take_back_memory(self) -> list[Trained]:
        """Call it before the library's weights change. It returns the tensors that are not views of those."""
        elsewhere = [tensor for tensor in self.tensors if not tensor.is_in_place()]
        self._require_same_places(elsewhere)
        for tensor in elsewhere:
            _take_back_memory(tensor)
        return elsewhere

    def edited(self) -> list[int]:
        """The indices of the tensors that PyTorch knows to have changed since the last update."""
        return [index for index, tensor in enumerate(self.tensors) if tensor.stamp != tensor.current_stamp()]

    def require_equal_on_all_ranks(self, indices: list[int]) -> None:
        """Collective. Each rank updates a part of every tensor, so different copies would be mixed."""
        own = [fingerprint([self.tensors[index].parameter]).hex() for index in indices]
        by_rank = [answer.split() for answer in self.job.meet("step", " ".join(own).encode())]
        for index, *fingerprints in zip(indices, *by_rank, strict=True):
            if len(set(fingerprints)) > 1:
                raise Error(
                    f"{self.tensors[index].name} was changed, and now differs between the ranks; make the "
                    "same change on all, or make it before the optimizer, which starts from rank 0's weights"
                )

    def fingerprint(self) -> bytes:
        return short_hash([fingerprint([tensor.weights]) for tensor in self.tensors])

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def await_update(self) -> None:
        for index in range(len(self.units)):
            self.native.weights(index)
        elsewhere = [tensor for tensor in self.tensors if not tensor.is_in_place()]
        _move_in_unless_watched([t for t in elsewhere if t.parameter.dtype == t.weights.dtype])
        for tensor in elsewhere:
            if not tensor.is_in_place():
                tensor.parameter.copy_(tensor.weights)
        for tensor in self.tensors:
            torch.autograd.graph.increment_version(tensor.parameter)
            tensor.stamp = tensor.current_stamp()

    def close(self) -> None:
        """Gives the parameters memory of their own again, so that the optimizer's can be freed."""
        self._stop()
        for tensor in self.tensors:
            has_views = tensor.lent is not None and _tensors_using(tensor.lent) > 1
            if tensor.is_in_place() and has_views and CAN_MOVE_STORAGE:
                _take_back_memory(tensor)  # Its views move with it.
            elif tensor.is_in_place():
                tensor.parameter.data = tensor.weights.clone()
            tensor.weights = tensor.lent = None
        self.tensors.clear()
        self.units.clear()

    def _start(self) -> None:
        stage, state, offload_state = self._options
        all_bf16 = all(tensor.parameter.dtype == torch.bfloat16 for tensor in self.tensors)
        self._native = _native.Optimizer.start(
            self.job.native,
            [[(tensor.name, tuple(tensor.parameter.shape)) for tensor in unit] for unit in self.units],
            stage,
            _native.Precision.bf16 if all_bf16 else _native.Precision.fp32,
            _native.StatePrecision[state],
            self.device.index if self.device.type == "cuda" else None,
            torch.get_num_threads(),
            offload_state,
        )
        self.job.optimizers.add(self._native)
        for index, unit in enumerate(self.units):
            self.native.set_weights(index, [as_capsule(tensor.parameter) for tensor in unit])
            for tensor, capsule in zip(unit, self.native.weights(index), strict=True):
                tensor.weights = torch.from_dlpack(capsule).view(tensor.parameter.shape)
                tensor.lent = None

    def _stop(self) -> None:
        self._native.close()
        self.job.optimizers.discard(self._native)

    def _require_same_places(self, tensors: list[Trained]) -> None:
        for tensor in tensors:
            if tensor.parameter.device != self.device or tensor.parameter.shape != tensor.weights.shape:
                raise Error(f"{tensor.name} has changed its device or shape; make the optimizer after that")
        if tensors:
            _only_device(tensors)

    @staticmethod
    def _is_too_wide(tensor: Trained) -> bool:
        return bool(tensor.weights.dtype not in (torch.float32, tensor.parameter.dtype))
