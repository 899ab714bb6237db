"""The files that a checkpoint of ZeroAdamW has beside its weights and moments."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from zrun._reporting import Error, log

FILE_NAME = "torch_state.pt"
FORMAT_VERSION = 1


def plain_name(name: str) -> str:
    """The same with and without torch.compile."""
    return name.replace("_orig_mod.", "")


def _buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    persistent = model.state_dict().keys()
    return {plain_name(name): buffer for name, buffer in model.named_buffers() if name in persistent}


def _read(contents: bytes) -> Any:
    return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True)


def pack(model: torch.nn.Module, groups: list[dict[str, Any]], extra: Mapping[str, Any]) -> bytes:
    state = {
        "version": FORMAT_VERSION,
        "groups": [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in groups
        ],
        "buffers": _buffers(model),
        "extra": dict(extra),
    }
    file = io.BytesIO()
    try:
        torch.save(state, file)
        _read(file.getvalue())  # Rather now than when it is needed.
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise Error(
            "`extra` or a parameter group holds something that torch.load(weights_only=True) cannot read; "
            "save only tensors, numbers, text, lists and dicts, such as a state_dict()"
        ) from error
    return file.getvalue()


def unpack(contents: bytes, model: torch.nn.Module, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Restores the buffers and the groups' settings, and returns the program's own part."""
    state = _read(contents)
    if state["version"] > FORMAT_VERSION:
        raise Error(
            f"{FILE_NAME} has format version {state['version']}, and this zrun reads up to {FORMAT_VERSION}; "
            "upgrade zrun"
        )
    for name, buffer in _buffers(model).items():
        saved = state["buffers"].get(name)
        if saved is not None and saved.shape == buffer.shape:
            buffer.detach().copy_(saved)
        else:
            log(f"warning: the checkpoint has no buffer {name} of that shape, so it stays as it is")
    if len(state["groups"]) == len(groups):
        for group, saved in zip(groups, state["groups"], strict=True):
            group.update(saved)
    else:
        log("warning: the checkpoint has more or fewer parameter groups, so their settings stay as they are")
    return dict(state["extra"])


def transformers_config(model: torch.nn.Module) -> dict[str, bytes]:
    """With this file, from_pretrained loads a checkpoint that holds all of the model."""
    write = getattr(getattr(model, "config", None), "to_json_string", None)
    return {"config.json": write().encode()} if callable(write) and not _buffers(model) else {}
