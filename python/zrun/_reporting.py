"""How the library's errors and messages reach a Python program."""

import logging

OUT_OF_STEP = "every rank must make the same backward passes and calls of the optimizer, save included"


class Error(RuntimeError):
    """The message names the cause and the way out.

    `exit_status` is what zrun's programs would exit with: 2 for wrong input, 75 if the call is worth
    repeating as it is, and otherwise 1.
    """

    __module__ = "zrun"

    def __init__(self, message: str, exit_status: int = 2) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def log(line: str, needs_attention: bool = True) -> None:
    logging.getLogger("zrun").log(logging.WARNING if needs_attention else logging.INFO, "%s", line)
