"""A model's state beside its trained weights: buffers, extra state and frozen parameters that change."""

import weakref
from collections.abc import Container, Iterator
from typing import Any

import torch

from zrun._contents import fingerprint
from zrun._reporting import Error

# Each module's parameters as the first optimizer saw them. One that is absent counts as changed.
# This outlives an optimizer, because the next one's checkpoints need what changed under the earlier one.
_first_seen: "weakref.WeakKeyDictionary[torch.nn.Module, dict[str, bytes]]" = weakref.WeakKeyDictionary()


def plain_name(name: str) -> str:
    """The same with and without torch.compile."""
    return name.replace("_orig_mod.", "")


def note_start(model: torch.nn.Module) -> None:
    """Call it once the ranks are equal, and before the first step."""
    for module in model.modules():
        if module not in _first_seen:
            _first_seen[module] = {
                key: fingerprint([parameter]) for key, parameter in module.named_parameters(recurse=False)
            }


def changed_parameters(model: torch.nn.Module, trained: Container[int]) -> dict[str, torch.Tensor]:
    """Skips the ids in `trained`. It compares values, because version counters miss writes to `.data`."""
    return {
        name: parameter
        for name, module, key, parameter in _parameters(model)
        if id(parameter) not in trained and _first_seen.get(module, {}).get(key) != fingerprint([parameter])
    }


def first_fingerprints(model: torch.nn.Module, trained: Container[int]) -> dict[str, bytes]:
    """Of the untrained parameters, as they were before the first step."""
    return {
        name: _first_seen[module][key]
        for name, module, key, parameter in _parameters(model)
        if id(parameter) not in trained and key in _first_seen.get(module, {})
    }


def buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: buffer for name, _, _, buffer in _buffers(model)}


def extra_states(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module.get_extra_state() for name, module in _with_extra_state(model).items()}


@torch.no_grad()  # type: ignore[untyped-decorator]
def restore_parameters(model: torch.nn.Module, saved: dict[str, torch.Tensor]) -> None:
    places = {name: place for name, *place in _parameters(model)}
    for name, values in saved.items():
        if name not in places or places[name][2].shape != values.shape:
            raise _mismatch(f"the model has no parameter {name} of shape {list(values.shape)}")
        module, key, parameter = places[name]
        parameter.copy_(values)
        _first_seen.get(module, {}).pop(key, None)


@torch.no_grad()  # type: ignore[untyped-decorator]
def restore_buffers(model: torch.nn.Module, saved: dict[str, torch.Tensor], *, is_complete: bool) -> None:
    _require_same_names("buffer", set(buffers(model)), set(saved), is_complete)
    for name, module, key, buffer in list(_buffers(model)):
        if name not in saved:
            continue
        if saved[name].shape == buffer.shape:
            buffer.copy_(saved[name])
            continue
        # Some modules, such as quantization's observers, resize a buffer when they load it.
        errors: list[str] = []
        own = {**module.state_dict(), key: saved[name]}
        module._load_from_state_dict(own, "", {"version": module._version}, False, [], [], errors)
        if errors:
            raise _mismatch(
                f"its buffer {name} has shape {list(saved[name].shape)}, not {list(buffer.shape)}"
            )


def restore_extra_states(model: torch.nn.Module, saved: dict[str, Any], *, is_complete: bool) -> None:
    modules = _with_extra_state(model)
    _require_same_names("extra state", set(modules), set(saved), is_complete)
    for name, state in saved.items():
        modules[name].set_extra_state(state)


def _mismatch(difference: str) -> Error:
    return Error(f"the checkpoint is of another model: {difference}; build the model as it was when saved")


def _require_same_names(kind: str, own: set[str], saved: set[str], is_complete: bool) -> None:
    if saved - own:
        raise _mismatch(f"the model has no {kind} {min(saved - own)}")
    if is_complete and own - saved:
        raise _mismatch(f"it has no {kind} {min(own - saved)}")


def _full_name(prefix: str, key: str) -> str:
    return plain_name(f"{prefix}.{key}" if prefix else key)


def _members(model: torch.nn.Module, table: str) -> Iterator[tuple[str, Any, str, Any]]:
    """Each tensor once, with its full name, its module and its name there."""
    seen = set()
    for prefix, module in model.named_modules():
        for key, tensor in getattr(module, table).items():
            if (
                tensor is not None
                and id(tensor) not in seen
                and key not in module._non_persistent_buffers_set
            ):
                seen.add(id(tensor))
                yield _full_name(prefix, key), module, key, tensor


def _parameters(model: torch.nn.Module) -> Iterator[tuple[str, Any, str, Any]]:
    return _members(model, "_parameters")


def _buffers(model: torch.nn.Module) -> Iterator[tuple[str, Any, str, Any]]:
    return _members(model, "_buffers")


def _with_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    inherited = torch.nn.Module.get_extra_state
    return {
        _full_name(prefix, "_extra_state"): module
        for prefix, module in model.named_modules()
        if getattr(type(module), "get_extra_state", inherited) is not inherited
    }
