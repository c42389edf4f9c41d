"""Inputs that do not hide rounding, and Newton-Schulz's right answer by way of the SVD."""

import math

import torch


def decaying(*shape, smallest=1e-4):
    """Singular values from 1 down to `smallest`, as a gradient's are. Gaussian ones are level."""
    G = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    U, S, Vh = torch.linalg.svd(G, full_matrices=False)
    return U * torch.logspace(0, math.log10(smallest), S.size(-1)) @ Vh


def exact(G, steps=5):
    U, S, Vh = torch.linalg.svd(G.detach().cpu().double(), full_matrices=False)
    S = S / S.norm(dim=-1, keepdim=True)
    for _ in range(steps):
        S = 3.4445 * S - 4.7750 * S**3 + 2.0315 * S**5
    return U * S[..., None, :] @ Vh


def relative_error(got, expected):
    got, expected = got.detach().cpu().double(), expected.cpu().double()
    return float((got - expected).norm() / expected.norm())
