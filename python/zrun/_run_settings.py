"""The settings that tell one ZeroAdamW run from another, which checkpoints record and a resume compares."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zrun._reporting import Error

# The fields of a transformers or PEFT config that change what a model computes, but no tensor's shape.
COMPUTING_FIELDS = re.compile(r"rope|rotary|norm_eps|sliding_window|softcap|hidden_act|lora_alpha|use_rslora")


def describe_run(
    model: torch.nn.Module, groups: Sequence[Mapping[str, Any]], given: Mapping[str, Any]
) -> dict[str, str]:
    """Call it before a scheduler has changed the groups."""
    settings: dict[str, Any] = {}
    for index, group in enumerate(groups):
        suffix = f" of group {index}" if len(groups) > 1 else ""
        settings[f"betas{suffix}"] = [float(beta) for beta in group["betas"]]
        settings |= {f"{key}{suffix}": float(group[key]) for key in ("lr", "eps", "weight_decay")}
    configs = {"config": getattr(model, "config", None)}
    configs |= {f"adapter {name}": config for name, config in getattr(model, "peft_config", {}).items()}
    for owner, config in configs.items():
        fields = config.to_dict() if hasattr(config, "to_dict") and config is not None else {}
        settings |= {
            f"{key} of the {owner}": value for key, value in fields.items() if COMPUTING_FIELDS.search(key)
        }
    texts = {name: json.dumps(value, sort_keys=True, default=str) for name, value in settings.items()}
    try:
        return texts | {str(name): json.dumps(value, sort_keys=True) for name, value in given.items()}
    except (TypeError, ValueError) as error:
        raise Error(f"run_settings takes only numbers, text, lists and dicts: {error}") from error


def describe_frozen(fingerprints: Mapping[str, bytes]) -> dict[str, str]:
    """A checkpoint does not hold these parameters, so they must be the same when it is resumed."""
    return {
        f"the frozen parameter {name}": hashlib.sha256(fingerprint).hexdigest()
        for name, fingerprint in fingerprints.items()
    }
