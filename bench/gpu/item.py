"""Runs one item in this process: `item.py PART ITEM real|tiny`, in a folder of its own."""

import importlib
import json
import math
import os
import sys
import traceback
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

# A warning from zrun fails the item, because a run looks correct once zrun has replaced a wrong kernel.
WARNINGS_FILE = Path("warnings")


class Item:
    """The argument of an item's function, which raises to fail, or raises unittest.SkipTest to skip."""

    def __init__(self, rehearses: bool) -> None:
        self.rehearses = rehearses
        self.torch_device = "cpu" if rehearses else "cuda"  # PyTorch cannot use the emulated GPU.
        self.shared_folder = Path(os.environ["KIT_SHARED"])
        self._figures: dict[str, Any] = {}

    def record(self, **figures: Any) -> None:
        self._figures |= figures
        self.write()

    def write(self, **verdict: str) -> None:
        # JSON has no NaN, and a failed item may well have one.
        plain = json.loads(json.dumps(self._figures), parse_constant=str)
        Path("result.draft").write_text(json.dumps(verdict | {"figures": plain}))
        Path("result.draft").replace("result.json")

    def require_close(self, name: str, got: list[float], want: list[float], tolerance: float) -> None:
        errors = [abs(one / other - 1) for one, other in zip(got, want, strict=True)]
        error = math.nan if any(map(math.isnan, errors)) else max(errors)
        self.record(**{name: got, f"{name}_reference": want, f"{name}_error": error})
        require(error <= tolerance, f"{name} is off by {error:.2g}, and {tolerance:g} is allowed")

    def shared(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder for all items of the part. The first item that needs it creates it atomically."""
        folder = self.shared_folder / f"shared-{name}"
        draft = Path(f"making-{name}").resolve()
        if not folder.exists() and not draft.exists():
            draft.mkdir()
            make(draft)
            if not WARNINGS_FILE.exists():  # After a warning, fallback kernels may have made it.
                draft.rename(folder)
        return folder if folder.exists() else draft

    def shared_json(self, name: str, make: Callable[[], Any]) -> Any:
        folder = self.shared(name, lambda draft: (draft / "value.json").write_text(json.dumps(make())))
        return json.loads((folder / "value.json").read_text())


def require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def main() -> None:
    part, name, size = sys.argv[1:]
    item = Item(rehearses=size == "tiny")
    try:
        getattr(importlib.import_module(f"part_{part}"), name)(item)
        if WARNINGS_FILE.exists():
            require(False, "; ".join(dict.fromkeys(WARNINGS_FILE.read_text().splitlines())))
    except unittest.SkipTest as reason:
        item.write(verdict="skipped", reason=str(reason))
    except Exception as error:
        traceback.print_exc()
        is_check = isinstance(error, AssertionError)
        item.write(verdict="failed", reason=str(error) if is_check else repr(error)[:500])
    else:
        item.write(verdict="passed")


if __name__ == "__main__":
    main()
