"""CUDA graphs, which launch a whole decode step at once."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Graph:
    def __init__(self, function: Callable[[], Tensor], pool: Any) -> None:
        self._function = function  # the graph holds only addresses, so this keeps its inputs alive
        self.graph = torch.cuda.CUDAGraph()
        # Only this thread is held to the rules of a capture: NIXL's makes CUDA calls of its own.
        capturing = torch.cuda.graph(self.graph, pool=pool, capture_error_mode="thread_local")
        # A capture that fails as it ends would leave the thread on the capture's stream.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            self._out = function()

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self._out


class CudaGraphPool:
    """Captures graphs that share their working memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._graphs = weakref.WeakSet[_Graph]()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        function()  # a capture cannot compile kernels or set cuBLAS up
        sibling = next(iter(self._graphs), None)  # a pool lasts only as long as one of its graphs
        graph = _Graph(function, sibling and sibling.graph.pool())
        self._graphs.add(graph)
        return graph
