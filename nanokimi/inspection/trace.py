"""What a model does with some tokens, seen from outside, so that it needs no code for it."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanokimi.errors import UserError

NO_ATTENTION = (
    "this model has no attention weights that can be read: that takes a call of "
    "F.scaled_dot_product_attention or nn.MultiheadAttention over the whole text"
)

Layers = list[tuple[str, Tensor]]  # each with its module's name, in the order in which they ran


class Trace(TorchFunctionMode):
    """One forward pass. While a mode is on, torch hands it every call of one of its functions.

    `window` is the model's attention_window. It may pad the text, and run those as a batch.
    """

    def __init__(self, model: nn.Module, tokens: list[int], window: int) -> None:
        super().__init__()
        self.n_tokens = len(tokens)
        self.window = window
        self.n_windows = 1  # more, once attention has been seen to run in them
        self.n_padded = len(tokens)
        self.running = [""]  # the modules that are in their forward, the innermost last
        self.attention: Layers = []  # (heads, T, T)
        self.experts: Layers = []  # (T, experts per token), the heaviest first

        idx = torch.tensor([tokens], device=next(model.parameters()).device)
        with ExitStack() as stack:
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self.enter, name)))
                stack.enter_context(module.register_forward_hook(self.leave))
                if route := route_of(module):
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
                if chosen.shape == weights.shape and chosen.shape[:-1].numel() == self.n_padded:
                    chosen = chosen.gather(-1, weights.argsort(descending=True))
                    chosen = chosen.reshape(self.n_padded, -1)[: self.n_tokens]
                    self.experts.append((name, chosen.cpu()))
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
        W = self.window
        if weights.ndim == 4 and weights.shape[2:] == (W, W) and len(weights) == math.ceil(T / W):
            self.n_windows = len(weights)
            self.n_padded = self.n_windows * W
            heads = [torch.block_diag(*windows) for windows in weights.unbind(1)]
            weights = torch.stack(heads)[:, :T, :T]
        if weights.shape[-2:] == (T, T):  # else it attends to something other than the tokens
            self.attention.append((self.running[-1], weights.reshape(-1, T, T).float().cpu()))


def route_of(module: nn.Module) -> Callable | None:
    """Its method of that name. A layer that is called so does not count."""
    route = getattr(module, "route", None)
    return route if callable(route) and hasattr(type(module), "route") else None


def attention_weights(
    query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Attention gives weights @ values. So for the identity it gives the weights, masks and all."""
    n_keys = key.size(-2)
    identity = torch.eye(n_keys).to(value).expand(*value.shape[:-1], n_keys)
    attend: Callable = F.scaled_dot_product_attention
    return attend(query, key, identity, *args, **kwargs)


def attention(model: nn.Module, tokens: list[int], window: int) -> Tensor:
    """(layers, heads, T, T), of the layers that have attention weights."""
    layers = [weights for _, weights in Trace(model, tokens, window).attention]
    if not layers:
        raise UserError(NO_ATTENTION)
    n_heads = [len(weights) for weights in layers]
    if len(set(n_heads)) > 1:
        raise UserError(f"layers of {n_heads} heads make no tensor: inspect() shows each of them")
    return torch.stack(layers)
