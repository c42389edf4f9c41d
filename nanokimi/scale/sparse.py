"""Embeddings with sparse=True: tables so large that a step should touch only the rows it read.

Momentum and weight decay would move every row at every step, so such a table has a rule of its
own, beside whichever optimizer trains the rest.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Embedding = nn.Embedding | nn.EmbeddingBag


class RowAdagrad(Optimizer):
    """Adagrad with one sum of squares for each row.

    A row without a gradient stays as it is, so sparse and dense gradients give the same step.
    A row's steps shrink as it is used, so a run's schedule is not applied on top: what the text
    says last of a rare row is worth as much as what it says first.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, eps: float = 1e-10) -> None:
        super().__init__(params, dict(lr=lr, eps=eps, rule="row-wise Adagrad"))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr = group.get("peak_lr", group["lr"])
            for table in group["params"]:
                if table.grad is None:
                    continue
                state = self.state[table]
                if not state:
                    state["row_squares"] = table.new_zeros(len(table))
                rows, grad = rows_of(table.grad)
                squares = state["row_squares"].index_select(0, rows) + grad.square().mean(1)
                state["row_squares"].index_copy_(0, rows, squares)
                rates = -lr / (squares.sqrt() + group["eps"])
                table.index_add_(0, rows, rates[:, None] * grad)


def rows_of(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that a gradient has, each once, and its values there."""
    if not grad.is_sparse:
        return torch.arange(len(grad), device=grad.device), grad
    grad = grad.coalesce()
    return grad.indices()[0], grad.values()


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """torch's function of this name, for sparse gradients too. Returns the norm before clipping."""
    stand_ins = []
    for p in parameters:
        if p.grad is not None and p.grad.is_sparse:
            p.grad = p.grad.coalesce()  # a row that was read twice has two entries until now
            values = p.grad.values()
            p = torch.empty_like(values)
            p.grad = values  # a view, so scaling it scales the sparse gradient
        stand_ins.append(p)
    return nn.utils.clip_grad_norm_(stand_ins, max_norm)


def sparse_embeddings(model: nn.Module) -> list[Embedding]:
    """Those that were built with sparse=True, whether or not they have since turned dense."""
    embeddings = [module for module in model.modules() if isinstance(module, Embedding)]
    return [module for module in embeddings if module.sparse or hasattr(module, "was_sparse")]


def table_optimizer(model: nn.Module, lr: float) -> RowAdagrad | None:
    """For the model's sparse embeddings, if it has any to train."""
    weights = dict.fromkeys(module.weight for module in sparse_embeddings(model))  # may be tied
    tables = [weight for weight in weights if weight.requires_grad]
    return RowAdagrad(tables, lr) if tables else None
