"""K2 and GPT-2 against transformers, and what the parts of K2 and K3 promise."""

from copy import deepcopy
from functools import partial
from unittest.mock import Mock

import k3_reference
import pytest
import torch
import torch.nn.functional as F
from conftest import Operations
from torch.utils.flop_counter import FlopCounterMode

from model import Kimi, ModelConfig, MoE, largest_logits, run_padded
from nanokimi.plugins import models

SMALL = dict(vocab_size=50, block_size=24, n_layer=3, n_head=4, n_embd=32, head_dim=12, rope_dim=4)
SMALL |= dict(kv_rank=12, mlp_dim=48, expert_dim=16, n_experts=6, experts_per_token=2)


def scrambled(**changes):
    """Large weights, uneven gains and a router bias: at initialisation, mistakes would hide."""
    torch.manual_seed(0)
    model = Kimi(ModelConfig(**SMALL | changes))
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.3).add_(tensor.ndim == 1)
    return model


every_model = pytest.mark.parametrize(
    "make", [scrambled, partial(k3_reference.scrambled, vocab_size=50)], ids=["k2", "k3"]
)


def tokens(batch=3, length=24):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(1))


def oracle(model):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    c = model.config
    config = DeepseekV3Config(
        vocab_size=c.vocab_size, hidden_size=c.n_embd, num_hidden_layers=c.n_layer,
        num_attention_heads=c.n_head, num_key_value_heads=c.n_head, intermediate_size=c.mlp_dim,
        moe_intermediate_size=c.expert_dim, n_routed_experts=c.n_experts or 2, n_shared_experts=1,
        num_experts_per_tok=c.experts_per_token, n_group=1, topk_group=1, num_mtp_layers=0,
        first_k_dense_replace=c.n_dense_layers if c.n_experts else c.n_layer,
        norm_topk_prob=c.experts_per_token > 1, routed_scaling_factor=c.experts_per_token**0.5,
        q_lora_rank=c.q_rank or None, kv_lora_rank=c.kv_rank, qk_rope_head_dim=c.rope_dim,
        qk_nope_head_dim=c.head_dim - c.rope_dim, v_head_dim=c.head_dim, rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": c.rope_theta},
    )  # fmt: skip
    reference = DeepseekV3ForCausalLM(config)
    reference.load_state_dict(as_deepseek(model.state_dict(), c))
    return reference.eval()


def as_deepseek(ours, c):
    renames = {
        "embed.": "embed_tokens.", "blocks.": "layers.", "attn_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm", "attn.": "self_attn.", "q_down": "q_a_proj",
        "q_norm": "q_a_layernorm", "q_up": "q_b_proj" if c.q_rank else "q_proj",
        "kv_down": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "kv_up": "kv_b_proj",
        ".out.": ".o_proj.", "shared": "shared_experts", "router.": "gate.",
        "mlp.router_bias": "mlp.gate.e_score_correction_bias",
    }  # fmt: skip
    theirs = {"lm_head.weight": ours.pop("head.weight")}
    for old, tensor in ours.items():
        name = old
        for a, b in renames.items():
            name = name.replace(a, b)
        if old.endswith("experts.gate"):
            name, tensor = f"{name}_up_proj", torch.cat([tensor, ours[old[:-4] + "up"]], 1)
        elif old.endswith(("gate", "up", "down")):
            name += "_proj" if ".experts." in old else "_proj.weight"
        if not old.endswith("experts.up"):
            theirs[f"model.{name}"] = tensor
    return theirs


@pytest.mark.parametrize(
    "changes", [{}, dict(q_rank=20, rope_theta=100.0), dict(n_experts=0), dict(experts_per_token=1)]
)
def test_logits_loss_and_gradients_equal_deepseek_v3(changes):
    model, idx = scrambled(**changes), tokens()
    reference = oracle(model)
    expected = reference(idx, labels=idx)
    logits, loss = model(idx, F.pad(idx[:, 1:], (0, 1), value=-1))
    torch.testing.assert_close(logits, expected.logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(loss, expected.loss)
    loss.backward()
    expected.loss.backward()
    gradients = as_deepseek({name: p.grad for name, p in model.named_parameters()}, model.config)
    expected_gradients = {name: p.grad for name, p in reference.named_parameters()}
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=2e-5)


def test_gpt2_has_the_logits_of_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = dict(vocab_size=50, n_layer=2, n_head=4, n_embd=32)
    model = models.new_model("gpt2", sizes | {"block_size": 24}).eval()
    renames = {
        "position_embed": "wpe", "embed": "wte", "blocks": "h", "attn_norm": "ln_1",
        "mlp_norm": "ln_2", "norm": "ln_f", "qkv": "c_attn", "attn.out": "attn.c_proj",
        ".up": ".mlp.c_fc", ".down": ".mlp.c_proj",
    }  # fmt: skip
    theirs = {}
    for name, weight in model.state_dict().items():
        weight.normal_(std=0.4)
        for old, new in renames.items():
            name = name.replace(old, new)
        theirs[name] = weight.T if ".c_" in name and weight.ndim == 2 else weight
    reference = GPT2LMHeadModel(GPT2Config(**sizes, n_positions=24)).eval()
    reference.transformer.load_state_dict(theirs)
    idx = torch.randint(50, (3, 24))
    torch.testing.assert_close(model(idx)[0], reference(idx).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("prompt", [1, 7])
def test_cached_logits_equal_uncached_and_only_latents_are_kept(prompt):
    model, idx, cache = scrambled(q_rank=8).eval(), tokens(), [[], [], []]
    pieces = [idx[:, :prompt], *idx[:, prompt:].split(1, 1)]
    cached = torch.cat([model(piece, cache=cache)[0] for piece in pieces], 1)
    torch.testing.assert_close(cached, model(idx)[0], rtol=0, atol=1e-4)
    assert sum(t.numel() for layer in cache for t in layer) == 3 * idx.numel() * (12 + 4)
    with pytest.raises(ValueError, match="one more at a time"):
        model(idx[:, :2], cache=cache)


@pytest.mark.parametrize("block_size, prompt", [(24, 40), (1, 2)])
@every_model
def test_generating_past_the_context_agrees_with_and_without_the_cache(make, block_size, prompt):
    model, start = make(n_layer=2, block_size=block_size).eval(), tokens(1, prompt)[0].tolist()
    cached, uncached = (list(model.generate(start, 30, 0, use_cache=c)) for c in (True, False))
    assert cached == uncached and len(cached) == 30 and len(start) == prompt


def test_a_full_context_goes_on_from_its_newer_half():
    model, start = scrambled().eval(), tokens(1, 24)[0].tolist()
    first, *rest = model.generate(start, 8, 0)
    assert rest == list(model.generate([*start[-12:], first], 7, 0))
    with pytest.raises(ValueError, match="list of at least one"):
        next(model.generate(tokens(), 1))


def naive_largest_logits(q, k):
    scores = q @ k.mT / q.size(-1) ** 0.5
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).amax((0, 2, 3))


@pytest.mark.parametrize("length", [1, 65, 1024])
def test_largest_logits_are_causal_and_exact_and_never_hold_all_scores(length):
    q, k = torch.randn(2, 2, 3, length, 8, generator=torch.Generator().manual_seed(length))
    k[:, :, -1] = 9 * q[:, :, max(0, length - 2)]  # a huge logit, in the future
    with Operations() as operations:
        largest = largest_logits(q, k)
    torch.testing.assert_close(largest, naive_largest_logits(q, k))
    assert max(x.numel() for operation in operations.seen for x in operation.results) < 1024**2


@pytest.fixture
def attended(monkeypatch):
    """The queries, keys and values of each call of attention."""
    spy = Mock(wraps=F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return spy.call_args_list


@every_model
def test_qk_clip_brings_exactly_the_offending_heads_to_tau(make, attended):
    model, idx = make(n_layer=1, q_rank=8).train(), tokens()
    model(idx)
    q, k, v = attended[0].args
    before = naive_largest_logits(q, k)
    tau = before.sort().values[1:3].mean().item()
    assert model.after_step(tau, 0)["max_logit"] == pytest.approx(before.max().item())
    model(idx)
    new_q, new_k, new_v = attended[1].args
    gamma = (tau / before).clamp(max=1)[:, None, None]
    torch.testing.assert_close(new_q @ new_k.mT, gamma * q @ k.mT)
    assert torch.equal(new_v, v)


@every_model
def test_evaluation_and_rates_of_zero_change_nothing_and_statistics_start_afresh(make):
    model = make(n_layer=2)
    before = deepcopy(model.state_dict())
    model.train()(tokens())
    model.after_step(0, 0)
    model.eval()(tokens())
    model.after_step(0.01, 0.1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@every_model
def test_balancing_evens_a_skewed_router(make):
    model, idx = make(n_layer=2, n_experts=6).train(), tokens(16)
    model.moes[0].router_bias[:2] += 1
    shares = []
    for _ in range(100):
        model(idx)
        shares.append(model.after_step(0, 0.01)["expert_load"])
    assert shares[0].max() > 0.4
    assert torch.stack(shares[-10:]).mean(0).sub(1 / 6).abs().max() < 0.03


def test_the_bias_follows_the_centred_sign_rule_in_fp32():
    moe = MoE(ModelConfig(**SMALL | dict(n_experts=4)).resolved())
    moe.router_bias += 1.0001
    moe.bfloat16().load.copy_(torch.tensor([9, 1, 1, 1]))
    moe.balance(1e-4)
    nudges = (moe.router_bias - 1.0001).tolist()
    assert nudges == pytest.approx([-1.5e-4, 5e-5, 5e-5, 5e-5], abs=2e-7)


def test_experts_compute_only_their_own_tokens_and_idle_ones_get_zero_gradients():
    moe = scrambled().moes[0]
    moe.router_bias[5] = -10
    with FlopCounterMode(display=False) as counter:
        y = moe(torch.randn(2, 10, 32))
    assert counter.get_total_flops() == 2 * 20 * (32 * 6 + (2 + 1) * 3 * 32 * 16)
    y.sum().backward()
    assert moe.load.sum() == 40 and moe.load[5] == 0 and not moe.experts.up.grad[5].any()


@pytest.mark.parametrize("tile", [1, 3, 64])
@pytest.mark.parametrize("counts", [[3, 0, 8, 1, 0, 5], [0, 0, 0, 0, 0, 17]])
def test_experts_in_tiles_equal_the_loop_and_drop_no_token(counts, tile):
    moe, counts = scrambled().moes[0], torch.tensor(counts)
    x = torch.randn(17, 32, requires_grad=True)
    padded, looped = run_padded(moe.experts, x, counts, tile), moe.run_experts(x, counts)
    torch.testing.assert_close(padded, looped, rtol=0, atol=1e-5)
    grads = [torch.autograd.grad(y.sin().sum(), [x, moe.experts.gate]) for y in (padded, looped)]
    torch.testing.assert_close(*grads, rtol=0, atol=1e-4)


@every_model
def test_off_the_cpu_a_step_reads_no_value_and_has_no_complex_number(make):
    """The meta device has no values, so reading one is an error."""
    model, idx = make(n_layer=2).train().to("meta"), tokens().to("meta")
    with Operations() as operations:
        model(idx, idx)[1].backward()
        assert set(model.after_step(100, 0.01)) == {"max_logit", "expert_load"}
    assert all(p.grad.shape == p.shape for p in model.parameters())
    dtypes = {x.dtype for operation in operations.seen for x in operation.results}
    assert dtypes <= {torch.float32, torch.int64, torch.bool}


def test_attention_gets_tensors_aligned_for_cudas_fused_kernels(attended):
    scrambled(head_dim=24, rope_dim=12)(tokens())
    numbers = [n for x in attended[0].args for n in (x.storage_offset(), *x.stride()[:-1])]
    assert all(number % 8 == 0 for number in numbers)


@every_model
def test_it_compiles_to_one_graph_that_no_routing_recompiles(make):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    model, backend = make(n_layer=2, n_experts=6).train(), CompileCounter()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for idle in range(2):
        model.moes[0].router_bias.copy_(-9.0 * (torch.arange(6) == idle))
        idx = tokens().roll(idle)
        loss = compiled(idx, idx)[1]
        torch.testing.assert_close(loss, model(idx, idx)[1])
        loss.backward()
        model.after_step(1.0, 0.01)
    assert backend.frame_count == 1


@pytest.mark.parametrize("logit", [-46, -100])
def test_the_routers_gradient_is_finite_when_every_score_is_tiny(logit):
    moe = Kimi(ModelConfig(vocab_size=9)).moes[0]
    moe.router.weight.data.fill_(logit / 64)
    _, weights = moe.route(torch.ones(1, 64))
    weights[0, 0].backward()
    assert moe.router.weight.grad.isfinite().all()
