"""Moves a module's parameters into the library's memory, and keeps the two in step."""

from dataclasses import dataclass

import torch
from torch.utils.dlpack import to_dlpack

from zrun import _job, _native
from zrun._reporting import Error

# Of a unit. A GPU needs larger ones to hide the delay of each collective.
UNIT_ELEMENTS = {"cpu": 2**21, "cuda": 2**24}


@dataclass(eq=False)
class Trained:
    name: str
    parameter: torch.Tensor
    weights: torch.Tensor = None  # In the library. The parameter is these, unless its type differs.

    def is_shared(self) -> bool:
        return bool(self.parameter.data_ptr() == self.weights.data_ptr())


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
    names: dict[int, str] = {}
    for tensor in tensors:
        first = names.setdefault(tensor.parameter.data_ptr(), tensor.name)
        if first != tensor.name:
            raise Error(
                f"{first} and {tensor.name} share their data; tie them by using one Parameter for both"
            )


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
        all_bf16 = all(tensor.parameter.dtype == torch.bfloat16 for tensor in tensors)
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
                if tensor.weights.dtype == tensor.parameter.dtype:
                    tensor.parameter.data = tensor.weights
        self.await_update()

    @property
    def native(self) -> _native.Optimizer:
        """The library's optimizer, on the caller's stream."""
        if self.device.type == "cuda":
            self._native.use_stream(torch.cuda.current_stream(self.device).cuda_stream)
        return self._native

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def take_edits(self, *, of_replaced_data: bool) -> None:
        """The library sees what the program writes into its memory. This brings in what lies elsewhere."""
        for tensor in self.tensors:
            if tensor.is_shared():
                continue
            parameter, weights = tensor.parameter, tensor.weights
            if parameter.device != self.device or parameter.shape != weights.shape:
                raise Error(f"{tensor.name} has changed its device or shape; make the optimizer after that")
            if parameter.dtype != weights.dtype:
                weights.copy_(torch.where(parameter == weights.to(parameter.dtype), weights, parameter))
            elif of_replaced_data:
                parameter.data = weights.copy_(parameter)
            else:
                raise Error(
                    f"the data of {tensor.name} was replaced, and saving would lose the trained weights; "
                    "put it back first, or change it with copy_()"
                )

    def version(self) -> int:
        """Grows with every edit that PyTorch knows of."""
        return sum(tensor.parameter._version for tensor in self.tensors)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def await_update(self) -> None:
        for index in range(len(self.units)):
            self.native.weights(index)
        for tensor in self.tensors:
            if tensor.parameter.dtype != tensor.weights.dtype:
                tensor.parameter.copy_(tensor.weights)
            elif not tensor.is_shared():
                tensor.parameter.data = tensor.weights
            torch.autograd.graph.increment_version(tensor.parameter)

    def close(self) -> None:
        """Gives the parameters memory of their own again, so that the optimizer's can be freed."""
        self._native.close()
        self.job.optimizers.discard(self._native)
        for tensor in self.tensors:
            if tensor.is_shared():
                tensor.parameter.data = tensor.weights.clone()
        self.tensors.clear()
        self.units.clear()
