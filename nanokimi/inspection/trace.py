"""What a model does with some tokens, seen from outside, so that it needs no code for it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanokimi.errors import UserError

IN_WINDOWS = "A model that cuts its text into windows needs a prompt that fits in one"
NO_ATTENTION = (
    "this model has no attention over the whole text that can be read: that takes a call of "
    f"F.scaled_dot_product_attention or nn.MultiheadAttention. {IN_WINDOWS}"
)

Layers = list[tuple[str, Tensor]]  # each with its module's name, in the order in which they ran


class Trace(TorchFunctionMode):
    """One forward pass. While a mode is on, torch hands it every call of one of its functions."""

    def __init__(self, model: nn.Module, tokens: list[int]) -> None:
        super().__init__()
        self.n_tokens = len(tokens)
        self.running = [""]  # the modules that are in their forward, the innermost last
        self.attention: Layers = []  # (heads, T, T)
        self.experts: Layers = []  # (T, experts per token), the heaviest first

        idx = torch.tensor([tokens], device=next(model.parameters()).device)
        with ExitStack() as stack:
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self.enter, name)))
                stack.enter_context(module.register_forward_hook(self.leave))
                route = getattr(module, "route", None)
                if callable(route) and hasattr(type(module), "route"):  # a method, not a layer
                    vars(module)["route"] = partial(self.route, name, route)
                    stack.callback(vars(module).pop, "route")
            with torch.no_grad(), self:
                logits, _ = model.eval()(idx)
        self.logits = logits[0].float().cpu()  # (T, vocab_size)

    def enter(self, name: str, *_: object) -> None:
        self.running.append(name)

    def leave(self, *_: object) -> None:
        self.running.pop()

    def route(self, name: str, route: Callable, *args: object, **kwargs: object) -> object:
        """Only a method that answers as K2's MoE.route does is taken for one."""
        result = route(*args, **kwargs)
        match result:
            case Tensor(dtype=torch.int64) as chosen, Tensor() as weights:
                if chosen.shape == weights.shape and chosen.shape[:-1].numel() == self.n_tokens:
                    chosen = chosen.gather(-1, weights.argsort(descending=True))
                    self.experts.append((name, chosen.reshape(self.n_tokens, -1).cpu()))
        return result

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.add_attention(attention_weights(*args, **kwargs))
        elif func is F.multi_head_attention_forward:  # whose own calls a mode does not see
            with_weights = kwargs | dict(need_weights=True, average_attn_weights=False)
            self.add_attention(func(*args, **with_weights)[1])
        return func(*args, **kwargs)

    def add_attention(self, weights: Tensor) -> None:
        T = self.n_tokens
        if weights.shape[-2:] == (T, T):  # else it attends to something other than the tokens
            self.attention.append((self.running[-1], weights.reshape(-1, T, T).float().cpu()))


def attention_weights(
    query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Attention gives weights @ values. So for the identity it gives the weights, masks and all."""
    n_keys = key.size(-2)
    identity = torch.eye(n_keys).to(value).expand(*value.shape[:-1], n_keys)
    attend: Callable = F.scaled_dot_product_attention
    return attend(query, key, identity, *args, **kwargs)


def attention(model: nn.Module, tokens: list[int]) -> Tensor:
    """(layers, heads, T, T), of the layers that have attention weights."""
    layers = [weights for _, weights in Trace(model, tokens).attention]
    if not layers:
        raise UserError(NO_ATTENTION)
    n_heads = [len(weights) for weights in layers]
    if len(set(n_heads)) > 1:
        raise UserError(f"layers of {n_heads} heads make no tensor: inspect() shows each of them")
    return torch.stack(layers)
