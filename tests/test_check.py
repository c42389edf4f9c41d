"""`nanokimi check`, and the faults of some devices."""

import cuda_stand_in
import pytest
import torch
import torch.nn.functional as F
from conftest import Operations
from conftest import k2 as model
from torch.torch_version import TorchVersion

from config.models import k3
from nanokimi import check, device, paths
from nanokimi.errors import UserError


def run_only(monkeypatch, *names, dtype="auto"):
    all_paths = paths.all_paths
    monkeypatch.setattr(
        paths, "all_paths", lambda world: [x for x in all_paths(world) if x.name in names]
    )
    check.main(check.CheckSettings(device="cpu", dtype=dtype))


def test_a_cpu_passes_and_so_does_a_graph(monkeypatch, capsys):
    seen = cuda_stand_in.install(monkeypatch)
    check.main(check.CheckSettings(device="cpu"))
    machine, lines = capsys.readouterr().out.split("\n\n")
    assert torch.__version__ in machine and "GB" in machine
    not_ok = [line for line in lines.splitlines() if "ok: error" not in line]
    assert len(not_ok) == 2 and all("kernel" in x and "skipped" in x for x in not_ok)
    assert [graph.replays for graph in seen.graphs] == [4, 4]


def test_half_precision_passes_unless_its_mask_leaks(monkeypatch, capsys):
    attention = F.scaled_dot_product_attention

    def leaking(q, k, v, is_causal):
        return attention(q, k, v, is_causal=is_causal and q.dtype == torch.float32)

    run_only(monkeypatch, "K2 forward and backward", "K3 causality", dtype="bfloat16")
    assert capsys.readouterr().out.count("ok: error") == 2
    monkeypatch.setattr(F, "scaled_dot_product_attention", leaking)
    with pytest.raises(UserError, match="K2 forward and backward; K3 causality"):
        check.main(check.CheckSettings(device="cpu", dtype="bfloat16"))
    assert capsys.readouterr().out.count("Avoid it with --dtype=float32") == 2


def test_a_path_that_raises_is_named_and_the_others_still_run(monkeypatch, capsys):
    monkeypatch.setattr(model, "run_padded", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match="failed: padded experts$"):
        run_only(monkeypatch, "padded experts", "Newton-Schulz, torch")
    broken, fine = capsys.readouterr().out.splitlines()[-2:]
    assert "division by zero. Avoid it with --n_experts=0" in broken and "ok: error" in fine


def test_a_resume_that_loses_the_momentum_fails(monkeypatch):
    monkeypatch.setattr("nanokimi.run.state.restore_optimizer", lambda *_: None)
    with pytest.raises(UserError, match="save and resume"):
        run_only(monkeypatch, "save and resume")


def test_a_card_without_kernels_is_passed_over_or_refused(monkeypatch, capsys):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand so on")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", lambda *_, device: torch.tensor(1.0))
    assert device.pick_device("auto").type == "cuda"
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert device.pick_device("auto").type == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert "no kernel image" in line and "pytorch.org" in line
    with pytest.raises(UserError, match="device=cuda:0 is not available.*no kernel image"):
        device.pick_device("cuda:0")


@pytest.mark.parametrize("version, dtype", [("2.12.1", torch.float32), ("2.13.0", torch.bfloat16)])
def test_an_apple_gpu_gets_half_precision_only_where_it_is_causal(monkeypatch, version, dtype):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert device.pick_dtype("bfloat16", torch.device("mps")) == dtype


def test_sampling_k3_makes_no_outer_product_by_bmm():
    """On CUDA, torch gives those to Triton, which needs a C compiler."""
    k3_model = k3.Model(k3.ModelConfig(vocab_size=9)).eval()
    cache = [[], []]
    with torch.no_grad(), Operations() as operations:
        k3_model(torch.tensor([[1, 2]]), cache=cache)
        k3_model(torch.tensor([[3]]), cache=cache)
    products = [x for x in operations.seen if x.func.overloadpacket is torch.ops.aten.bmm]
    assert min(product.args[0].size(2) for product in products) > 1
