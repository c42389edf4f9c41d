"""CUDA graphs on a CPU: a replay runs the recorded operations on the recorded tensors, and no
Python of the model's. So a stale or an aliased buffer gives the wrong result that a GPU would."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from conftest import k2 as model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nanokimi.scale import graphs


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if torch.is_tensor(leaf)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.replays = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing\nand so on")
        result = func(*args, **kwargs or {})
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            record = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))
            self.operations.append((func, *record))
        return result

    def pool(self):
        return None

    def spoil(self):
        """A capture computes nothing."""
        for _, args, kwargs, result in self.operations:
            given = {x.untyped_storage().data_ptr() for x in tensors((args, kwargs))}
            for x in tensors(result):
                if x.is_floating_point() and x.untyped_storage().data_ptr() not in given:
                    x.data.fill_(torch.nan)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        self.replays += 1
        for func, args, kwargs, result in self.operations:
            for old, new in zip(tensors(result), tensors(func(*args, **kwargs))):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def install(monkeypatch):
    """Returns the captured graphs, the generator, and the modes of waiting that are set."""
    seen = SimpleNamespace(graphs=[], generator=Mock(), modes=[])

    @contextmanager
    def capture(graph, pool=None, stream=None):
        with graph:
            yield
        seen.graphs.append(graph)
        if len(seen.graphs) % 2 == 0:  # the forward pass's results had to last until now
            seen.graphs[-2].spoil()
            graph.spoil()

    stand_ins = dict(
        CUDAGraph=Graph,
        graph=capture,
        stream=nullcontext,
        current_device=lambda: 0,
        default_generators=[seen.generator],
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=seen.modes.append,
    )
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(graphs, "side_stream", lambda device: None)
    monkeypatch.setattr(graphs, "why_no_graph", lambda world: None)

    def as_on_a_gpu(moe, x, counts):
        return model.run_padded(moe.experts, x, counts, 8)

    monkeypatch.setattr(model.MoE, "run_experts", as_on_a_gpu)
    return seen
