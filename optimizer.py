"""Muon: momentum whose update is orthogonalised, with AdamW for what is not a hidden matrix.

A gradient G = U S V^T is dominated by a few directions. Muon steps along U V^T instead, which
moves every direction equally, and gets there without an SVD, by a few matrix products.
From Keller Jordan's Muon, with the decay and scaling of Moonlight (arXiv 2502.16982).

One step is Muon.step. A hidden matrix goes through `direction`, `orthogonalize` (whose loop is
`iterate`, just below) and `apply_update`; every other parameter goes through `adamw_update`.
To try an idea, edit a copy: `cp optimizer.py mine.py`, then `train.py --optimizer=mine.py`.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real

import torch
from torch import Tensor, nn

try:  # The one seam: on a GPU, a Triton kernel stands in for `iterate` once the two have agreed.
    from nanokimi.backend import kernel_or
except ImportError:
    kernel_or = None  # type: ignore[assignment]

Group = dict  # one of an optimizer's param_groups
State = dict  # what an optimizer keeps for one parameter
Triples = list[tuple[float, float, float]]  # (a, b, c) for each step
Coefficients = str | Sequence[float]  # a name in COEFFICIENTS, or one (a, b, c) for all steps


class Defaults:
    ns_steps: int = 5
    ns_coefficients: Coefficients = "jordan"
    nesterov: bool = True
    eps: float = 1e-30  # a gradient below this counts as zero
    adamw_eps: float = 1e-8
    # train.py has values of its own for these four, tuned for small models, until you edit one.
    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    betas: tuple[float, float] = (0.9, 0.95)


def iterate(G: Tensor, triples: Triples, eps: float, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz on a stack, (matrices, rows, cols) in and out.

    A step keeps U and V, and sends each singular value s to a s + b s^3 + c s^5.
    """
    X = normalize(G, eps, dtype)
    tall = X.size(1) > X.size(2)
    if tall:
        X = X.mT  # so that X X^T is the smaller square
    for a, b, c in triples:
        A = X @ X.mT
        B = b * A + c * A @ A
        X = a * X + B @ X
    return X.mT if tall else X


def normalize(G: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Divide each matrix by its Frobenius norm, so that no singular value is above 1."""
    X = G.to(torch.promote_types(G.dtype, torch.float32))
    # By the largest entry first, so that the norm's squares neither overflow nor vanish.
    peak = X.abs().amax((1, 2), keepdim=True)
    X = X / peak.clamp(min=max(eps, torch.finfo(X.dtype).tiny))
    X = X / torch.linalg.matrix_norm(X, keepdim=True).clamp(min=1)
    return X.to(dtype)


JORDAN = (3.4445, -4.7750, 2.0315)  # (a, b, c), chosen to lift small singular values fast
COEFFICIENTS: dict[str, Triples] = {  # a triple for each step; the last one repeats
    "jordan": [JORDAN],
    "polar_express": [  # arXiv 2505.16932; dividing s by 1.02 leaves room for rounding
        (a / 1.02, b / 1.02**3, c / 1.02**5)
        for a, b, c in [
            (8.287212018, -23.595886519, 17.300387313),
            (4.107059112, -2.947849917, 0.544843108),
            (3.948690853, -2.908902116, 0.551819139),
            (3.318419657, -2.488488024, 0.510048940),
            (2.300652020, -1.668903985, 0.418807312),
        ]
    ]
    + [(1.875, -1.25, 0.375)],
}
SCALINGS: dict[str, Callable[[int, int], float]] = {
    # An orthogonal m x n matrix has RMS 1/sqrt(max(m, n)); bring it to AdamW's usual 0.2.
    "adamw": lambda rows, cols: 0.2 * max(rows, cols) ** 0.5,
    "original": lambda rows, cols: max(1, rows / cols) ** 0.5,
    "spectral_unclamped": lambda rows, cols: (rows / cols) ** 0.5,
}
TORCHS_SCALINGS = {None: "original", "match_rms_adamw": "adamw"}  # its names, in adjust_lr_fn


def newton_schulz(
    G: Tensor,
    steps: int = Defaults.ns_steps,
    eps: float = Defaults.eps,
    backend: str = "auto",
    coefficients: Coefficients = Defaults.ns_coefficients,
    dtype: str = "auto",
) -> Tensor:
    """Push the singular values of each (rows, cols) matrix in G towards 1."""
    is_real_matrix = G.ndim >= 2 and G.is_floating_point() and G.layout == torch.strided
    require(is_real_matrix, "newton_schulz takes dense, real floating point (..., rows, cols)")
    _check_iteration(steps, eps, backend, coefficients, dtype)
    if G.numel() == 0:
        return torch.empty_like(G)
    stack = G.detach().reshape(-1, *G.shape[-2:])
    run = kernel_or(iterate, backend, G.device) if kernel_or is not None else iterate
    with torch.autocast("cpu" if G.is_meta else G.device.type, enabled=False):
        X = run(stack, _triples(coefficients, steps), eps, _precision(dtype, G))
    return X.contiguous().to(G.dtype).view(G.shape)


class Muon(torch.optim.Optimizer):
    """Muon for matrices, and AdamW for the groups marked use_muon=False.

    Such a group may set its own `betas` and `eps`. A 3-D parameter is a stack of matrices, such
    as experts, unless its group has flatten=True; more dimensions mean a convolution's filters.
    At the same rate, a step is 0.2 sqrt(cols) times torch.optim.Muon's, unless scaling="original".
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group],
        lr: float | Tensor = Defaults.lr,
        weight_decay: float = Defaults.weight_decay,
        momentum: float = Defaults.momentum,
        nesterov: bool = Defaults.nesterov,
        ns_coefficients: Coefficients = Defaults.ns_coefficients,
        eps: float = Defaults.eps,
        ns_steps: int = Defaults.ns_steps,
        adjust_lr_fn: str | None = "unset",  # torch.optim.Muon's name for `scaling`
        *,
        backend: str = "auto",
        scaling: str | None = None,  # a name in SCALINGS (None: "adamw")
        ns_dtype: str = "auto",
    ) -> None:
        if adjust_lr_fn != "unset":
            theirs = _scaling({"adjust_lr_fn": adjust_lr_fn})
            require(scaling in (None, theirs), f"{scaling=} and {adjust_lr_fn=} differ: give one")
            scaling = theirs
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            nesterov=nesterov,
            ns_steps=ns_steps,
            ns_coefficients=ns_coefficients,
            ns_dtype=ns_dtype,
            eps=eps,
            backend=backend,
            scaling="adamw" if scaling is None else scaling,
            use_muon=True,
            flatten=False,
        )
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            update = self.muon_update if group["use_muon"] else self.adamw_update
            for params in batches(group):  # Muon's matrices come one shape at a time
                grads: list = [p.grad for p in params]
                states = [self.state[p] for p in params]
                update(group, params, grads, states)
        return loss

    def muon_update(
        self, group: Group, params: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        """One step of Muon, in three stages."""
        shape = matrix_shape(params[0], group)
        directions = self.direction(group, params, grads, states)
        stack = torch.cat([direction.reshape(-1, *shape) for direction in directions])
        stack = self.orthogonalize(stack, group)
        self.apply_update(group, params, unstack(stack, params), shape)

    def direction(
        self, group: Group, params: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> list[Tensor]:
        """Stage 1, element by element: the momentum. A _foreach_ call loops over its lists."""
        beta = group["momentum"]
        momenta = moments(states, "momentum", params)
        torch._foreach_lerp_(momenta, grads, 1 - beta)  # M = beta M + (1 - beta) G
        if group["nesterov"]:
            return list(torch._foreach_lerp(grads, momenta, beta))  # beta M + (1 - beta) G
        return momenta

    def orthogonalize(self, stack: Tensor, group: Group) -> Tensor:
        """Stage 2, on whole matrices: U S V^T becomes U V^T. (matrices, rows, cols) in and out."""
        return newton_schulz(
            stack,
            steps=group["ns_steps"],
            eps=group["eps"],
            backend=group["backend"],
            coefficients=group["ns_coefficients"],
            dtype=group["ns_dtype"],
        )

    def apply_update(
        self, group: Group, params: list[Tensor], updates: list[Tensor], shape: tuple[int, int]
    ) -> None:
        """Stage 3, element by element: decay, and step. `shape` is a whole matrix's."""
        lr = float(group["lr"])
        scale = SCALINGS[_scaling(group)](*shape)
        torch._foreach_add_(params, params, alpha=-lr * group["weight_decay"])  # W -= lr wd W
        torch._foreach_add_(params, updates, alpha=-lr * scale)  # W -= lr scale U V^T

    def adamw_update(
        self, group: Group, params: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        """One step of AdamW, for the embeddings, the head and the vectors."""
        lr = float(group["lr"])
        beta1, beta2 = group["betas"]
        if "max_momentum" in group and "betas" not in self.defaults:  # as under OneCycleLR,
            beta1 = group["momentum"]  # which cycles this
        for state in states:
            state["step"] = state.get("step", 0) + 1

        # Moving averages of the gradient and of its square.
        means = moments(states, "exp_avg", params)
        squares = moments(states, "exp_avg_sq", params)
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

        # Both averages start at zero; dividing by 1 - beta^step undoes that.
        rates = [-lr / (1 - beta1 ** state["step"]) for state in states]
        rms = torch._foreach_div(squares, [1 - beta2 ** state["step"] for state in states])
        torch._foreach_sqrt_(rms)
        torch._foreach_add_(rms, group["eps"])

        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
        torch._foreach_addcdiv_(params, means, rms, rates)  # W += rate * mean / rms

    def add_param_group(self, param_group: Group) -> None:
        if not param_group.get("use_muon", True):
            param_group = {"betas": Defaults.betas, "eps": Defaults.adamw_eps} | param_group
        super().add_param_group(param_group)  # which fills in the defaults
        group = self.param_groups.pop()  # it stays only if it passes
        check_group(group)
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: dict) -> None:
        """Takes its own state, or torch.optim.Muon's."""
        saved = state_dict["param_groups"]
        state = state_dict["state"]
        require(all("ns_steps" in g for g in saved), "this state was saved by another optimizer")
        if "use_muon" not in saved[0]:  # it is torch's
            state = {key: {"momentum": x["momentum_buffer"]} for key, x in state.items() if x}
        saved = [self.defaults | group for group in saved]
        for group in saved:
            check_group(group | {"params": []})
        self.param_groups = _regrouped(self.param_groups, saved)
        super().load_state_dict({"state": state, "param_groups": saved})


def split_parameters(
    model: nn.Module,
    *,
    adamw_keywords: Iterable[str] = (),
    no_decay_keywords: Iterable[str] = (),
    include: Iterable[Tensor] | None = None,
    exclude: Iterable[Tensor] = (),
) -> list[Group]:
    """Groups for Muon(): each trainable parameter once, with the names under "param_names".

    Muon gets the hidden matrices, routers and experts among them. AdamW gets the vectors, which
    are not decayed, and the embeddings, heads and depthwise filters, whose rows are unrelated.
    The keywords are parts of names, and any module may list its own in attributes that are called
    the same. include and exclude are parameters to keep to or leave out.
    """
    for_adamw = outer_parameters(model) | _named_by(model, "adamw_keywords", adamw_keywords)
    no_decay = _named_by(model, "no_decay_keywords", no_decay_keywords)
    filters = {p for m in model.modules() if hasattr(m, "kernel_size") for p in m.parameters()}
    include = set(model.parameters() if include is None else include)
    exclude = set(exclude)
    is_own = include | exclude <= set(model.parameters())
    require(is_own, "include and exclude take the model's parameters, not their names or copies")
    require(not any(map(nn.parameter.is_lazy, include)), "run a model with lazy layers once first")

    groups: dict[tuple[bool, ...], Group] = {}
    for name, p in model.named_parameters():
        if not p.requires_grad or p not in include or p in exclude:
            continue
        vector = p.ndim < 2 or p.numel() == max(p.shape)
        use_muon = not vector and p not in for_adamw
        decay = not vector and p not in no_decay
        flatten = use_muon and p in filters
        empty = dict(params=[], param_names=[], use_muon=use_muon, flatten=flatten)
        group = groups.setdefault((use_muon, decay, flatten), empty)
        group["params"].append(p)
        group["param_names"].append(name)
        if not decay:
            group["weight_decay"] = 0.0
    return sorted(groups.values(), key=lambda group: not group["use_muon"])  # Muon's first


def create_optimizer(
    model: nn.Module | Iterable[Group],
    optimizer: str = "muon",
    learning_rate: float = Defaults.lr,
    *,
    weight_decay: float = Defaults.weight_decay,
    adamw_learning_rate: float | None = None,
    betas: tuple[float, float] = Defaults.betas,
    adamw_eps: float = Defaults.adamw_eps,
    **muon_args: object,
) -> Muon:
    """Build "muon" or "adamw" for a model, or for groups such as split_parameters makes.

    adamw_learning_rate is for the parameters that are not Muon's, under either optimizer.
    """
    require(optimizer in ("muon", "adamw"), f"optimizer must be muon or adamw, not {optimizer!r}")
    require("lr" not in muon_args, "create_optimizer calls it learning_rate, not lr")
    require(optimizer == "muon" or "eps" not in muon_args, "eps is Muon's; AdamW's is adamw_eps")
    groups = split_parameters(model) if isinstance(model, nn.Module) else list(model)
    require(all(isinstance(g, dict) for g in groups), "give a model or groups, not parameters")

    adamw = dict(betas=betas, eps=adamw_eps)
    for i, group in enumerate(groups):
        hidden = group.get("use_muon", True)
        if not hidden and adamw_learning_rate is not None:
            group = {"lr": adamw_learning_rate} | group
        if not hidden or optimizer == "adamw":
            group = adamw | group | {"use_muon": False}
        groups[i] = dict(group)  # the caller's stay as they are
    muon = Muon(groups, lr=learning_rate, weight_decay=weight_decay, **muon_args)  # type: ignore[arg-type]
    if optimizer == "adamw":
        muon.defaults |= adamw | {"use_muon": False}  # for groups that are added later
    return muon


# That is the whole method. The rest keeps its books, sorts parameters and checks arguments.

# ---- Bookkeeping ----


def _triples(coefficients: Coefficients, steps: int) -> Triples:
    if isinstance(coefficients, str):
        row = COEFFICIENTS[coefficients]
        return [row[min(i, len(row) - 1)] for i in range(steps)]
    a, b, c = map(float, coefficients)
    return [(a, b, c)] * steps


def _precision(name: str, G: Tensor) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if G.dtype == torch.float64:
        return torch.float64
    # Once normalised, nothing is far above 1, where fp16 is 8 times as fine as bf16.
    fp16_is_fast = G.is_cuda and torch.cuda.get_device_capability(G.device) >= (8, 0)
    return torch.float16 if fp16_is_fast else torch.float32


def _scaling(group: Group) -> str:
    name = group["adjust_lr_fn"] if "adjust_lr_fn" in group else group["scaling"]
    return TORCHS_SCALINGS.get(name, name)


def moments(states: list[State], name: str, params: list[Tensor]) -> list[Tensor]:
    """Each parameter's moving average of this name, which starts at zero."""
    for state, p in zip(states, params):
        if name not in state:
            state[name] = torch.zeros_like(p)
    return [state[name] for state in states]


def matrix_shape(p: Tensor, group: Group) -> tuple[int, int]:
    first, *rest = p.shape
    if p.ndim == 3 and not group["flatten"]:  # a stack
        return rest[0], rest[1]
    return first, math.prod(rest)


def unstack(stack: Tensor, params: list[Tensor]) -> list[Tensor]:
    """Views of the stack, one in the shape of each parameter."""
    pieces = stack.flatten().split([p.numel() for p in params])
    return [piece.view_as(p) for piece, p in zip(pieces, params)]


def batches(group: Group) -> Iterator[list[Tensor]]:
    """Parameters that can be updated together, few enough at a time to bound the scratch memory."""
    by_kind = defaultdict(list)
    for p in group["params"]:
        if p.grad is not None and p.numel() > 0:
            _check_gradient(p.grad, group)
            shape = matrix_shape(p, group) if group["use_muon"] else None
            by_kind[p.device, p.dtype, shape].append(p)
    for alike in by_kind.values():
        capacity = 2**20 if alike[0].is_cpu else 2**25  # elements: fit a cache, or fill a GPU
        n = max(1, capacity // max(p.numel() for p in alike))
        yield from (alike[i : i + n] for i in range(0, len(alike), n))


def _regrouped(groups: list[Group], saved: list[Group]) -> list[Group]:
    """The parameters in the groups that their state was saved for, if both have their names."""
    by_name = {name: p for g in groups for name, p in zip(g.get("param_names", ()), g["params"])}
    names = [name for group in saved for name in group.get("param_names", ())]
    if sorted(names) != sorted(by_name) or len(names) != sum(len(g["params"]) for g in groups):
        is_alike = [g["use_muon"] for g in groups] == [g["use_muon"] for g in saved]
        require(is_alike, "this state was saved for other groups of parameters")
        return groups
    rules = {name: g["use_muon"] for g in groups for name in g["param_names"]}
    n_moved = sum(rules[name] != g["use_muon"] for g in saved for name in g["param_names"])
    if n_moved:
        message = f"{n_moved} of the parameters change between Muon and AdamW, to their saved rule"
        warnings.warn(message, stacklevel=3)
    return [{"params": [by_name[name] for name in group["param_names"]]} for group in saved]


# ---- Which parameter is which, in anyone's model ----


def outer_parameters(model: nn.Module) -> set[Tensor]:
    """Those of the embeddings, the norms, the depthwise filters and the heads."""
    kinds = nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm
    modules = [m for m in model.modules() if isinstance(m, kinds) or _is_depthwise(m)]
    found = {p for module in modules for p in module.parameters()}
    head = _head(model)
    n_outputs = {len(p) for p in head if p.ndim == 2}  # the number of tokens or classes
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    n_outputs |= {table.num_embeddings for table in tables[:1]}
    return found | head | _other_heads(model, n_outputs) | _bare_tables(model, n_outputs)


def _head(model: nn.Module) -> set[Tensor]:
    """What is called a head, or else the last layer or the last linear one, if not in a block."""
    head_names = {"head", "lm_head", "classifier", "score"}
    named: set[Tensor] = set()
    for name, p in model.named_parameters(remove_duplicate=False):  # a tied head counts
        if p.ndim >= 2 and (name in head_names or head_names & set(name.split(".")[:-1])):
            named.add(p)
    if named:
        return named
    kinds = nn.Linear | nn.modules.conv._ConvNd
    layers = [
        (n, m) for n, m in model.named_modules() if isinstance(m, kinds) and not _is_depthwise(m)
    ]
    linears = [(name, module) for name, module in layers if isinstance(module, nn.Linear)]
    for name, module in layers[-1:] + linears[-1:]:
        if not _block_of(name):
            return set(module.parameters())
    return set()


def _other_heads(model: nn.Module, n_outputs: set[int]) -> set[Tensor]:
    """Layers that have as many outputs as the head, and that no other layer can follow."""
    blocks = defaultdict(list)
    for name, p in model.named_parameters():
        if p.ndim == 2:
            blocks[_block_of(name.rpartition(".")[0])].append(p)
    outside = blocks.pop("", [])
    candidates = outside + [block[-1] for block in blocks.values() if not _feeds(block[-1], block)]
    return {p for p in candidates if len(p) in n_outputs and not _feeds(p, outside)}


def _bare_tables(model: nn.Module, n_outputs: set[int]) -> set[Tensor]:
    """Lookup tables that are plain parameters: of tokens, of positions or of n-grams."""
    found: set[Tensor] = set()
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        found |= {p for name, p in own.items() if "embed" in name}
        bare: list[Tensor] = [p for name, p in own.items() if p.ndim == 2 and "weight" not in name]
        for p in bare:
            rows, cols = p.shape
            if (module is model or rows in n_outputs or rows > 16 * cols) and not _feeds(p, bare):
                found.add(p)
    return found


def _feeds(p: Tensor, matrices: list) -> bool:
    """Whether another of these matrices has as many inputs as p has outputs."""
    return any(other is not p and other.size(1) == len(p) for other in matrices)


def _block_of(layer: str) -> str:
    """The numbered block around a layer: "blocks.3" for "blocks.3.attn.out", or else ""."""
    match = re.match(r"((?:.*?\.)??\d+)\.", layer)
    return match[1] if match else ""


def _is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd) and 1 < module.groups == module.in_channels


def _named_by(model: nn.Module, argument: str, keywords: Iterable[str]) -> set[Tensor]:
    """The parameters that the caller's keywords name, or a module's attribute of that name."""
    searches = [(model, keywords)]
    searches += [(module, getattr(module, argument, ())) for module in model.modules()]
    found: set[Tensor] = set()
    for module, words in searches:
        for word in [words] if isinstance(words, str) else words:
            matches = {p for name, p in module.named_parameters() if word.lower() in name.lower()}
            if not word or not matches:
                problem = "is in no parameter's name" if word else "is an empty keyword"
                warnings.warn(f"{argument}: {word!r} {problem}", stacklevel=3)
            found |= matches
    return found


# ---- What would go wrong without a word ----


def check_group(group: Group) -> None:
    require(torch.as_tensor(group["lr"]).numel() == 1, "a tensor lr must have one element")
    for name in ("lr", "weight_decay"):
        require(0 <= group[name] < math.inf, f"{name} must be 0 or more, not {group[name]}")
    for beta in (group["momentum"], *group.get("betas", ())):
        require(0 <= beta < 1, f"momentum and betas must be in [0, 1), not {beta}")
    for name in ("nesterov", "use_muon", "flatten"):  # "false" would count as true
        require(not isinstance(group[name], str), f"{name} must be True or False, not text")
    require(group["eps"] > 0, f"eps must be above 0, not {group['eps']}")
    require(_scaling(group) in SCALINGS, f"scaling or adjust_lr_fn must be in {list(SCALINGS)}")
    fits = not group["use_muon"] or all(p.ndim >= 2 for p in group["params"])
    require(fits, "Muon takes matrices: put vectors in a group with use_muon=False")
    _check_iteration(
        group["ns_steps"],
        group["eps"],
        group["backend"],
        group["ns_coefficients"],
        group["ns_dtype"],
    )


def _check_iteration(
    steps: int, eps: float, backend: str, coefficients: Coefficients, dtype: str
) -> None:
    require(steps in range(1, 1001), f"ns_steps must be from 1 to 1000, not {steps}")
    require(0 <= eps < math.inf, f"eps must be 0 or more, not {eps}")
    backends = ["auto", "torch"] if kernel_or is None else ["auto", "torch", "triton"]
    require(backend in backends, f"backend must be one of {backends}, not {backend!r}")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    require(dtype in dtypes, f"ns_dtype must be one of {dtypes}, not {dtype!r}")
    if isinstance(coefficients, str):
        is_known = coefficients in COEFFICIENTS
    else:
        is_known = [isinstance(x, Real) and math.isfinite(x) for x in coefficients] == [True] * 3
    require(is_known, f"ns_coefficients must be in {list(COEFFICIENTS)} or, for Muon(), a triple")


def _check_gradient(grad: Tensor, group: Group) -> None:
    if grad.layout != torch.strided:
        raise ValueError("sparse gradients are not supported: use sparse=False, or SparseAdam")
    if grad.is_complex():
        raise ValueError("complex parameters are not supported: give them to torch.optim.AdamW")
    if grad.dtype == torch.float16 and not group["use_muon"]:
        raise ValueError("AdamW underflows in fp16: keep these parameters in fp32")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
