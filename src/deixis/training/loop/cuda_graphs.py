"""Passes replayed as CUDA graphs, for small networks whose kernels are quicker than their launch.

The matching runs on the CPU, so a pass is two graphs: before it, and after it with the gradients.
"""

from collections import Counter

import torch
from torch import Tensor

from deixis.backends.cuda_graphs import map_tensors
from deixis.training.data.batches import Batch
from deixis.training.data.targets import BatchCounts
from deixis.training.losses.matching import match_queries
from deixis.training.losses.objective import Terms, compute_total_loss
from deixis.training.model.training_module import TrainingModule

_EAGER_PASSES = 2  # of each shape, which compile and tune its kernels
_MAX_SHAPES = 4


class GraphedPasses:
    def __init__(self, module: TrainingModule, loss_weights: dict[str, float]) -> None:
        self._module, self._loss_weights = module, loss_weights
        self._stream = torch.cuda.Stream()
        self._pass_counts: Counter[object] = Counter()
        self._graphs: dict[object, _Graphs] = {}

    def run_pass(self, batch: Batch, counts: BatchCounts) -> Terms:
        """Sets the gradients."""
        shape = repr(map_tensors(Tensor.size, batch))
        self._pass_counts[shape] += 1
        # Autograd remembers streams, so eager passes use the one that graphs are captured on.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._pass_counts[shape] == _EAGER_PASSES + 1 and len(self._graphs) < _MAX_SHAPES:
                self._graphs[shape] = _Graphs(self._module, batch, counts, self._loss_weights)
            if shape in self._graphs:
                terms, gradients = self._graphs[shape].replay(batch, counts)
            else:
                terms = self._module(batch, counts)
                gradients = _compute_gradients(self._module, terms, self._loss_weights)
        torch.cuda.current_stream().wait_stream(self._stream)
        for weight, gradient in zip(self._module.weights, gradients, strict=True):
            weight.grad = gradient
        return terms


def _compute_gradients(
    module: TrainingModule, terms: Terms, weights: dict[str, float]
) -> list[Tensor]:
    results = torch.autograd.grad(compute_total_loss(terms, weights), list(module.weights))
    return [gradient.contiguous() for gradient in results]


def _flatten_tensors(batch: Batch, counts: BatchCounts) -> list[Tensor]:
    results: list[Tensor] = []
    map_tensors(results.append, (batch, counts))
    return results


class _Graphs:
    def __init__(
        self, module: TrainingModule, batch: Batch, counts: BatchCounts, weights: dict[str, float]
    ) -> None:
        batch, counts = map_tensors(Tensor.clone, (batch, counts))
        self._inputs = _flatten_tensors(batch, counts)
        self._before, self._after = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream, mode = torch.cuda.current_stream(), "thread_local"  # the loader pins memory
        with torch.cuda.graph(self._before, None, stream, mode):
            self._outputs = module.compute_outputs(batch)
        self._matches = torch.zeros_like(self._outputs.costs[..., 0], dtype=torch.int64)
        with torch.cuda.graph(self._after, self._before.pool(), stream, mode):
            self._terms = module.compute_losses(self._outputs, batch, self._matches, counts)
            self._gradients = _compute_gradients(module, self._terms, weights)

    def replay(self, batch: Batch, counts: BatchCounts) -> tuple[Terms, list[Tensor]]:
        for static_input, new_input in zip(
            self._inputs, _flatten_tensors(batch, counts), strict=True
        ):
            static_input.copy_(new_input)
        self._before.replay()
        self._matches.copy_(match_queries(self._outputs.costs, batch.targets.valid))
        self._after.replay()
        return self._terms, self._gradients
