"""The files that a checkpoint of ZeroAdamW has beside its weights and moments."""

import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from zrun import _untrained
from zrun._reporting import Error

FILE_NAME = "torch_state.pt"
FORMAT_VERSION = 2
FROZEN_NAME = "torch_frozen.pt.{}"
FILE_LIMIT_BYTES = 2**30  # The library takes no larger file.

Groups = list[dict[str, Any]]


def pack(
    model: torch.nn.Module, changed: Mapping[str, torch.Tensor], groups: Groups, extra: Mapping[str, Any]
) -> dict[str, bytes]:
    """`changed` holds the parameters that no optimizer saves, but that have changed."""
    # Without a copy, torch.save would write all of a storage that a parameter is only a part of.
    frozen = (
        _write({name: p.detach().to("cpu", copy=True) for name, p in changed.items()}) if changed else b""
    )
    files = {
        FROZEN_NAME.format(index): frozen[start : start + FILE_LIMIT_BYTES]
        for index, start in enumerate(range(0, len(frozen), FILE_LIMIT_BYTES))
    }
    state = {
        "version": FORMAT_VERSION,
        "groups": [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in groups
        ],
        "buffers": _untrained.buffers(model),
        "extra_states": _untrained.extra_states(model),
        "frozen_files": len(files),
        "extra": dict(extra),
    }
    return files | {FILE_NAME: _write(state)}


def unpack(
    files: dict[str, bytes], model: torch.nn.Module, groups: Groups, device: torch.device, stale: set[str]
) -> dict[str, Any]:
    """Restores the model's untrained state and the groups' settings, and returns the program's own part.

    `stale` names the untrained parameters that this process has changed, which the checkpoint must replace.
    """
    state = _read(files[FILE_NAME])
    if state["version"] > FORMAT_VERSION:
        raise Error(
            f"{FILE_NAME} has format version {state['version']}, and this zrun reads up to {FORMAT_VERSION}; "
            "upgrade zrun"
        )
    if len(state["groups"]) != len(groups):
        raise Error(
            f"the checkpoint has {len(state['groups'])} parameter groups, not {len(groups)}; "
            "make the optimizer with the same groups, and change their settings after loading"
        )
    parts = [files[FROZEN_NAME.format(index)] for index in range(state.get("frozen_files", 0))]
    frozen = _read(b"".join(parts)) if parts else {}
    if lost := stale - set(frozen):
        raise Error(
            f"{min(lost)} has changed in this run, and the checkpoint does not hold its earlier values; "
            "build the model and the optimizer again, and load the checkpoint into those"
        )
    extra_states = state.get("extra_states", {})
    if extra_states and device.type == "cuda":  # A module may keep the tensors that it is given.
        extra_states = _read(files[FILE_NAME], device)["extra_states"]
    is_complete = state["version"] > 1
    _untrained.restore_parameters(model, frozen)
    _untrained.restore_buffers(model, state["buffers"], is_complete=is_complete)
    _untrained.restore_extra_states(model, extra_states, is_complete=is_complete)
    for group, saved in zip(groups, state["groups"], strict=True):
        group.update(saved)
    return dict(state["extra"])


def transformers_config(model: torch.nn.Module) -> dict[str, bytes]:
    """With this file, from_pretrained loads a checkpoint that holds all of the model."""
    write = getattr(getattr(model, "config", None), "to_json_string", None)
    if not callable(write) or _untrained.buffers(model) or _untrained.extra_states(model):
        return {}
    # from_pretrained converts to the config's type, which `model.to(dtype)` does not update.
    types = {parameter.dtype for parameter in model.parameters()}
    dtype = str(types.pop() if len(types) == 1 else torch.float32).removeprefix("torch.")

    def with_dtype(section: dict[str, Any]) -> dict[str, Any]:
        return section | {key: dtype for key in ("dtype", "torch_dtype") if key in section}

    config = json.loads(write(), object_hook=with_dtype) | {"dtype": dtype}
    return {"config.json": (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()}


def _write(state: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(state, file)
        _read(file.getvalue())  # Rather now than when it is needed.
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise Error(
            "`extra`, a parameter group or a module's own state holds something that "
            "torch.load(weights_only=True) cannot read; save only tensors, numbers, text, lists and dicts, "
            "or allow its class with torch.serialization.add_safe_globals"
        ) from error
    return file.getvalue()


def _read(contents: bytes, gpu: torch.device | None = None) -> Any:
    """Tensors that were on a GPU go to `gpu`, if there is one, and all others to the host."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda(gpu) if gpu is not None and location.startswith("cuda") else storage

    return torch.load(io.BytesIO(contents), map_location=place, weights_only=True)
