"""Real ranks on loopback that live through many tests, and the jobs that they are given."""

import multiprocessing.connection
import os
import signal
import traceback
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from conftest import each_step, forkserver, world_of
from conftest import optimizer_py as optimizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nanokimi
import train
from nanokimi import scale
from nanokimi.errors import Interrupted, UserError
from nanokimi.run import Run, checkpoint, optimizer_probe, report

LOOPBACK = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


class Group:
    """group(job, *arguments) runs the job on every rank, and lists their results or UserErrors."""

    def __init__(self, size, folder):
        self.size, self.folder, self.starts = size, folder, 0
        self.processes, self.pipes = [], []

    def start(self):
        self.starts += 1
        self.pipes, ends = zip(*(multiprocessing.Pipe() for _ in range(self.size)))
        for rank, end in enumerate(ends):
            env = dict(os.environ, **LOOPBACK, RANK=str(rank), WORLD_SIZE=str(self.size))
            store = f"file://{self.folder}/{self.size}-{self.starts}"
            self.processes.append(forkserver().Process(target=serve, args=(env, store, end)))
            self.processes[-1].start()

    def close(self):
        for pipe in self.pipes:
            pipe.close()
        while self.processes:
            self.processes[-1].join(3)
            self.processes[-1].kill()
            self.processes.pop().join()

    def __call__(self, job, *arguments):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((job, arguments))
        results, waiting = {}, list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 200)
            fine, value = ready[0].recv() if ready else (False, "the ranks hang")
            if not fine:
                self.close()
                raise AssertionError(value)
            results[ready[0]] = value
            waiting.remove(ready[0])
        return [results[pipe] for pipe in self.pipes]


def serve(env, store, pipe):
    os.environ.update(env, LOCAL_WORLD_SIZE=env["WORLD_SIZE"])
    torch.set_num_threads(1)
    report.plot_loss = lambda *_: None  # slower than the whole run
    dist.init_process_group("gloo", store, rank=int(env["RANK"]), world_size=int(env["WORLD_SIZE"]))
    while True:
        try:
            job, arguments = pipe.recv()
        except EOFError:
            return dist.destroy_process_group()
        try:
            pipe.send((True, job(*arguments)))
        except UserError as error:
            pipe.send((True, error))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def observed(cfg):
    """Train, with expert 0 kept idle, and say what this rank did and held."""
    stats = dict(matrices=0, sent=0, gradients=0)
    place, orthogonalize = scale.World.place, optimizer.newton_schulz
    all_to_all, finish = dist.all_to_all_single, Run.finish
    models = []

    def placing(world, model):
        models.append(model)
        for moe in model.moes:
            moe.router_bias[0] = -10
        return place(world, model)

    def newton_schulz(stack, *arguments, **options):
        stats["matrices"] += len(stack)
        return orthogonalize(stack, *arguments, **options)

    def all_to_all_single(received, parts, **arguments):
        stats["sent"] += parts.numel()
        return all_to_all(received, parts, **arguments)

    def count_gradients(*_):
        grads = [p.grad for p in models[-1].parameters() if p.grad is not None]
        stats["gradients"] = max(stats["gradients"], sum(scale.local(g).nbytes for g in grads))

    def finishing(run, *arguments):
        weights = [scale.local(p).detach() for p in run.model.parameters()]
        stats["weights"] = sum(w.nbytes for w in weights)
        stats["masters"] = sum(master.nbytes for master in run.world.masters.values())
        stats["state"] = report.state_bytes(run.optimizer)
        stats["checksum"] = sum(w.double().square().sum().item() for w in weights)
        return finish(run, *arguments)

    with (
        mock.patch.object(scale.World, "place", placing),
        mock.patch.object(optimizer, "newton_schulz", newton_schulz),
        mock.patch.object(dist, "all_to_all_single", all_to_all_single),
        mock.patch.object(optimizer_probe, "movements", lambda _: None),  # whose steps would count
        mock.patch.object(Run, "finish", finishing),
        register_optimizer_step_pre_hook(count_gradients),
    ):
        result = train.train(cfg)
    return result | stats


def stopped(cfg):
    """Only the last rank gets the signal, at step 2. Returns the message."""

    def signalled(run, step):
        if (step, run.world.rank) == (2, run.world.size - 1):
            signal.raise_signal(signal.SIGTERM)

    with each_step(signalled), pytest.raises(Interrupted, match="saved step 2") as stop:
        observed(cfg)
    return str(stop.value)


def overflowing(cfg, step):
    """One number of the last rank's gradient is infinite at this step."""
    seed_dropout, hooks = scale.World.seed_dropout, []

    def spoil(grad):
        return grad.flatten().index_fill(0, torch.tensor(0), torch.inf).view_as(grad)

    def before_head(head, _):
        hooks.append(head.weight.register_hook(spoil))  # FSDP2 has gathered it by now

    def starting_a_step(world, at):
        while hooks:
            hooks.pop().remove()
        if (at, world.rank) == (step, world.size - 1):
            hooks.append(world.model.head.register_forward_pre_hook(before_head))
        seed_dropout(world, at)

    with mock.patch.object(scale.World, "seed_dropout", starting_a_step):
        return observed(cfg)


def failing_on_one_rank(cfg):
    """What each rank is told when a job fails on rank 1, with an error that cannot be pickled."""
    world = world_of(cfg)

    def job():
        if world.rank == 1:
            raise KeyError("a bug", lambda: None)

    try:
        world.each(job)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def compiled(cfg):
    """Traced and differentiated as for Inductor, without its minutes of C++."""
    torch._dynamo.reset()
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        return observed(cfg.replace(compile=True))


def example(code):
    """Run a block of the docs, and return its losses."""
    keep_group = mock.patch.multiple(
        dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()
    )
    with keep_group, mock.patch("builtins.print") as printed:
        exec(code, {})
    return [call.args[0] for call in printed.call_args_list]


def with_a_full_disk(cfg):
    save_file = checkpoint.save_file

    def until_full(tensors, path):
        if checkpoint.steps(path.parents[2]):
            raise OSError("No space left on device")
        save_file(tensors, path)

    with mock.patch.object(checkpoint, "save_file", until_full):
        return observed(cfg)


def each_its_own(settings):
    return train.train(settings[dist.get_rank()])


def users_model(folder, mesh_shape, masters):
    """Muon on somebody's FSDP2 model, saved and loaded by torch's own tools half way.

    Returns the largest difference from the same steps without sharding."""

    def build(sharded):
        torch.manual_seed(0)
        layers = [nn.Conv1d(3, 7, 2), nn.Flatten(), nn.Linear(21, 2), nn.Linear(2, 11)]
        model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(11, 5))
        if sharded:
            names = ("replicate", "shard")[-len(mesh_shape) :]
            fully_shard(model, mesh=init_device_mesh("cpu", mesh_shape, mesh_dim_names=names))
        muon = nanokimi.create_optimizer(model, learning_rate=0.05, nesterov=masters)
        muon = nanokimi.MasterWeights(muon) if masters else muon
        return model, nanokimi.shard_muon(muon) if sharded else muon

    def steps(model, muon, seeds):
        for seed in seeds:
            x = torch.randn(32, 3, 4, generator=torch.Generator().manual_seed(seed))
            (model(x) - x[:, 0, :1].sin()).square().mean().backward()
            muon.step()
            muon.zero_grad()

    whole, cut = build(False), build(True)
    steps(*whole, range(4))
    steps(*cut, range(2))
    if not masters:
        dcp.save(dict(zip("mo", get_state_dict(*cut))), checkpoint_id=folder)
        cut = build(True)
        dcp.load(state := dict(zip("mo", get_state_dict(*cut))), checkpoint_id=folder)
        set_state_dict(*cut, model_state_dict=state["m"], optim_state_dict=state["o"])
    steps(*cut, range(2, 4))
    pairs = zip(whole[0].parameters(), cut[0].parameters())
    return max((a - b.full_tensor()).abs().max().item() for a, b in pairs)
