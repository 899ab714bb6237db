"""Finds the end of a backward pass, which PyTorch does not announce if the pass raises."""

import weakref
from collections.abc import Callable

import torch


class BackwardEnd:
    """Made during a backward pass, it calls `on_end` when the outermost pass has succeeded."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._graph = torch._C._current_graph_task_id()
        callback = _Callback(on_end)
        callback.queue()
        self._callback = weakref.ref(callback)

    def is_of_current_graph(self) -> bool:
        return bool(self._graph == torch._C._current_graph_task_id())

    def is_pending(self) -> bool:
        """Only the pass holds the callback, so that is gone once the pass has ended in any way."""
        return self._callback() is not None


class _Callback:
    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end

    def queue(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of the outer one.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node is not None] if outer else []
        if not following:
            self._on_end()
            return

        def queue_in_outer_graph(_gradients: object) -> None:
            hook.remove()
            self.queue()

        hook = following[0].register_prehook(queue_in_outer_graph)
