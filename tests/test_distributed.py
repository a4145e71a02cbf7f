"""A patched model on two gloo processes, and on one NCCL rank, against one stock process."""

import datetime
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.utils._python_dispatch import TorchDispatchMode

from corekernels.adapters.torch.optim import AdamW
from corekernels.adapters.transformers import patch
from examples import fine_tune
from tests.families import tiny
from tests.models import assert_same, batch, build, recorded_ops, step
from tests.test_lora import lora_twins

FUSED_LOSS, SHARDED_LOSS = "fused_linear_cross_entropy", "_head_shard"


def compare(model, stock, mesh, split, tolerance=2e-5, **options):
    """With `split`, each rank takes its own rows. Returns the ops that ran."""
    inputs = batch(mesh.device_type, rows=4) | options
    inputs = {n: t[:, :8] if torch.is_tensor(t) else t for n, t in inputs.items()}
    expected = step(stock, {n: t for n, t in inputs.items() if not n.startswith("return_")})
    if split:  # the ranks' gradients are averaged, and their token counts differ
        count = (inputs["labels"][:, 1:] >= 0).sum() / mesh.size()
        rows = slice(mesh.get_rank(), None, mesh.size())
        inputs = {n: t[rows] if torch.is_tensor(t) else t for n, t in inputs.items()}
        inputs["num_items_in_batch"] = count
    with recorded_ops() as ran:
        found = step(model, inputs)
    if split:
        dist.all_reduce(found["loss"])
        found["loss"] /= mesh.size()
    whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in found.items()}
    assert_same({n.removeprefix("module."): t for n, t in whole.items()}, expected, tolerance)
    fused = {name.removeprefix("lora_") for name in ran}
    assert {"rope", "qkv_projection"} & fused and {"swiglu", "gated_mlp"} & fused
    return ran


def ddp(mesh, folder):
    model, stock = (build("llama", mesh.device_type) for _ in range(2))
    model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    patch(model)
    assert FUSED_LOSS in compare(model, stock, mesh, split=True, return_token_accuracy=True)


def fsdp_after_the_patch(mesh, folder):
    sizes = {"vocab_size": 128, "num_key_value_heads": 1}  # few tokens for the tied head
    model, stock = (build("llama", mesh.device_type, **sizes) for _ in range(2))
    patch(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    ran = compare(model, stock, mesh, split=True)
    assert FUSED_LOSS in ran and {"_gated_replay", "_rms_norm_replay"} <= set(ran)


def fsdp_with_experts_and_the_delta_rule_checkpointed(mesh, folder):
    model, stock = (tiny("qwen3_next", mesh.device_type) for _ in range(2))
    patch(model)
    model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    ran = compare(model, stock, mesh, split=True, tolerance=1e-4)
    assert {"moe_backward", "moe_route_backward", "linear_attention_backward"} <= set(ran)


def fsdp_with_lora(mesh, folder):
    model, stock = lora_twins("qwen3", mesh.device_type)
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for _ in range(2):
        assert "lora_gated_mlp_backward" in compare(model, stock, mesh, split=True)


def fsdp_before_the_patch_with_a_head_of_its_own(mesh, folder):
    model, stock = (build("qwen3", mesh.device_type) for _ in range(2))
    model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh)
    assert not patch(model).left
    ran = compare(model, stock, mesh, split=True)
    assert FUSED_LOSS in ran and ran.count("qkv_projection") == 4  # the checkpoints repeat it


def fsdp_in_bfloat16_with_norm_and_head_as_a_group(mesh, folder):
    model, stock = (build("granite", mesh.device_type) for _ in range(2))
    patch(model)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, [model.model.norm, model.lm_head], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    assert FUSED_LOSS in compare(model, stock, mesh, split=True, tolerance=0.1)


def _tensor_parallel(mesh, sequence):
    model, stock = (build("mistral", mesh.device_type) for _ in range(2))
    between = Shard(1) if sequence else Replicate()
    plan = {"lm_head": tp.ColwiseParallel(input_layouts=between, output_layouts=Replicate())}
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = tp.RowwiseParallel(output_layouts=between)
    for name in ("mlp.gate_proj", "mlp.up_proj", *(f"self_attn.{n}_proj" for n in "qkv")):
        plan[f"model.layers.*.{name}"] = tp.ColwiseParallel()
    if sequence:
        gather = {"input_layouts": between, "desired_input_layouts": Replicate()}
        plan["model.layers.0"] = tp.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=between, use_local_output=True
        )
        plan["model.layers.*.mlp"] = tp.PrepareModuleInput(**gather)
        plan["model.layers.*.self_attn"] = tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
        for name in ("norm", "layers.*.input_layernorm", "layers.*.post_attention_layernorm"):
            plan[f"model.{name}"] = tp.SequenceParallel(use_local_output=True)
    patch(model)
    tp.parallelize_module(model, mesh, plan)
    assert "loss" in patch(model).fused
    ran = compare(model, stock, mesh, split=False, return_predicted_tokens=True)
    assert SHARDED_LOSS in ran and "rms_norm" in ran
    return model


class _Operators(TorchDispatchMode):
    """Records what runs on plain tensors. CommDebugMode would leave its module hooks behind."""

    names = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.names += (str(func),)
        return func(*args, **kwargs or {})


def tensor_parallel(mesh, folder):
    model = _tensor_parallel(mesh, sequence=False)
    with _Operators() as ran:
        step(model, batch(mesh.device_type))
    gathers = [name for name in ran.names if "c10d" in name and "gather" in name]
    assert len(gathers) == 1  # of the rows' statistics: none of the head or its logits


def sequence_parallel(mesh, folder):
    _tensor_parallel(mesh, sequence=True)


def tensor_parallel_by_transformers(mesh, folder):
    model = fine_tune.load(str(folder), "tp", mesh.device_type)
    assert SHARDED_LOSS in compare(model, build("qwen3", mesh.device_type), mesh, split=False)


def our_optimizer_steps_and_clips_shards(mesh, folder):
    model, stock = (build("qwen3", mesh.device_type) for _ in range(2))
    fully_shard(model, mesh=mesh)
    ours = AdamW(model.parameters(), lr=0.01, eps=0.01, max_grad_norm=0.1)
    theirs = torch.optim.AdamW(stock.parameters(), lr=0.01, eps=0.01)
    for _ in range(2):
        for each in (model, stock):
            step(each, batch(mesh.device_type))
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.1)
        ours.step(), theirs.step()
        torch.testing.assert_close(ours.grad_norm, norm, rtol=1e-4, atol=0)
    whole = {name: weight.full_tensor() for name, weight in model.named_parameters()}
    assert_same(whole, dict(stock.named_parameters()))


def the_example_learns_alike_in_every_mode(mesh, folder):
    device, rows = mesh.device_type, batch()["input_ids"].numpy()
    ddp, fsdp, tp = (
        list(fine_tune.train(fine_tune.load(str(folder), mode, device), mode, device, [rows] * 3))
        for mode in ("ddp", "fsdp", "tp")
    )
    assert ddp[2] < ddp[1] < ddp[0]
    torch.testing.assert_close([fsdp, tp], [ddp, ddp], rtol=1e-5, atol=0)


DATA_PARALLEL = [
    fsdp_with_experts_and_the_delta_rule_checkpointed,
    fsdp_with_lora,
    ddp,
    our_optimizer_steps_and_clips_shards,
    fsdp_after_the_patch,
    fsdp_before_the_patch_with_a_head_of_its_own,
    fsdp_in_bfloat16_with_norm_and_head_as_a_group,
]
SCENARIOS = [
    *DATA_PARALLEL,
    tensor_parallel,
    sequence_parallel,
    tensor_parallel_by_transformers,
    the_example_learns_alike_in_every_mode,
]


def _rank(rank, size, device, folder, scenarios):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    backend, patience = {"cpu": "gloo", "cuda": "nccl"}[device], datetime.timedelta(seconds=60)
    dist.init_process_group(backend, f"file://{folder}/store", patience, size, rank)
    mesh = dist.init_device_mesh(device, (size,))
    for scenario in scenarios:
        try:
            scenario(mesh, folder)
        except Exception:
            (folder / f"{scenario.__name__}.{rank}.failed").write_text(traceback.format_exc())
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("device", "size", "scenarios"),
    [
        pytest.param("cpu", 2, SCENARIOS, id="cpu"),
        pytest.param("cuda", 1, DATA_PARALLEL, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_sharded_model_has_the_loss_and_gradients_of_one_process(
    device, size, scenarios, tmp_path, monkeypatch
):
    if device == "cpu":  # or transformers would put each rank on a GPU
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    build("qwen3").save_pretrained(tmp_path)
    torch.multiprocessing.spawn(_rank, (size, device, tmp_path, scenarios), size)
    failed = {path.name.partition(".")[0]: path.read_text() for path in tmp_path.glob("*.failed")}
    if failed:
        pytest.fail("\n".join(f"{name}: {trace}" for name, trace in failed.items()), pytrace=False)
