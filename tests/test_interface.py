"""Released names and arguments keep working. Add to these tables, and never take away."""

import inspect
import json
import re
from functools import reduce
from pathlib import Path

import pytest
from fastcore.docments import docments

import dtrain_nb
from dtrain_nb import compat
from dtrain_nb.notebook.options import PARSERS

# What follows a * is given by keyword.
CALLS = {
    "DiffusionFamily": "",
    "EMA": "model decay",
    "EMA.update": "",
    "EMA.applied": "",
    "EMA.state_dict": "",
    "EMA.load_state_dict": "saved",
    "Checkpointer": "folder state * keep keep_best higher_is_better trainable_only remote",
    "Checkpointer.wait": "* remote",
    "Checkpointer.save": "step * blocking metric overlap",
    "Checkpointer.resume": "step * only",
    "Checkpointer.steps": "",
    "FSDPConfig": "sharding_strategy backward_prefetch cpu_offload num_replicate num_shard "
    "mixed_precision_dtype use_device_mesh * recompute fp32_attention compile "
    "block_types quantize quantize_experts fp8_matmul tile_tokens cache_modulation "
    "gather_for_sampling",
    "Pool": "num_processes device * devices share_devices nodes address",
    "Pool.run": "code * ranks background",
    "Pool.call": "function *",
    "Pool.push": "",
    "Pool.pull": "name rank",
    "Pool.debug": "rank",
    "Pool.wait": "",
    "Pool.interrupt": "",
    "Pool.status": "",
    "Pool.close": "",
    "SequenceParallel": "algo * degree ulysses_degree",
    "SequenceParallel.layout": "seq_len * heads",
    "SequenceParallel.apply": "model",
    "SequenceParallel.remove": "model",
    "SequenceParallel.shard": "batch",
    "Trainer": "model optimizer loss_fn data * scheduler max_grad_norm ema_decay checkpoint_dir "
    "save_every keep resume callbacks loss_scaling trainable_only name eval_data eval_every "
    "keep_best remote",
    "Trainer.fit": "steps * epochs",
    "Trainer.rewind": "step",
    "Trainer.evaluate": "data",
    "Trainer.stop": "",
    "Trainer.save": "",
    "adapters_off": "model",
    "between_steps": "checkpointer step",
    "causal_lm_loss": "model batch",
    "check_parity": "build_model batch loss_fn fsdp_config * sequence_parallel tolerance",
    "contain_invalid_grad": "optimizer",
    "ddpm_loss": "model batch * scheduler caption_dropout variance_weight reduction",
    "decode_latents": "pipeline latents * output_type",
    "encode_images": "pipeline folder cache * resolution aspect_ratios max_sequence_length "
    "default_caption caption_column encoding skip_bad sources masks rejected",
    "encode_text": "tokenizer source cache * max_length pack train_on column ignore encoding "
    "skip_bad",
    "encode_videos": "pipeline folder cache * frames fps resolution masks rejected",
    "export_pretrained": "model out * dtype max_shard_size merge format adapter",
    "flow_matching_loss": "model batch * scheduler shift timesteps caption_dropout guidance "
    "noise_range pipeline reduction",
    "fsdp_wrapper": "model fsdp_config ignored_modules",
    "gathered": "model",
    "global_mean": "total count",
    "init_distributed": "device * timeout",
    "is_distributed_training": "",
    "launch": "function * num_processes",
    "load_runs": "",
    "load_sharded": "model_class name_or_folder fsdp_config * subfolder revision dtype lora "
    "frozen config variant",
    "log": "step",
    "log_samples": "pipeline prompts * every seed name fps",
    "log_to": "folder * trackers",
    "make_loader": "dataset global_batch_size * seed grad_accumulation sequence_parallel shuffle "
    "num_workers collate_fn shapes device",
    "plan_memory": "build_model build_batch * world_size memory lora optimizer sequence_degree "
    "fsdp_config grad_accumulation",
    "predict": "model latents noise_level batch * guidance unconditional",
    "sample_rand": "batch * stream",
    "sample_randn": "batch like * stream",
    "compat.Accelerator": "",
    "compat.AutoModelForCausalLM.from_pretrained": "path * rope_theta",
    "compat.CrossEntropyLoss": "ignore_index reduction * inplace_backward",
    "compat.Qwen2ForCausalLM_RingAttn": "config",
    "compat.apply_seq_parallel_monkey_patch": "seq_algo model",
    "compat.apply_unsloth_offloaded_gradient_checkpoint_monkey_patch": "",
    "compat.contain_invalid_grad": "optimizer",
    "compat.deepspeed_zero_init_disabled_context_manager": "",
    "compat.import_from_transformers_modules": "pretrained_model_name_or_path file_name "
    "class_name * trust_remote_code",
    "compat.is_distributed_training": "",
    "compat.patch_npu_diffusers_get_1d_rotary_pos_embed": "",
    "compat.patch_npu_record_stream": "",
    "compat.prepare_dataloader": "seq_algo dataloader accelerator",
    "compat.prepare_seq_parallel_inputs": "seq_algo input_ids position_ids target_ids rank "
    "world_size device * ring_degree",
    "compat.remove_excess_checkpoints": "save_directory checkpoints_total_limit checkpoint_prefix"
    " is_main_process",
}
INHERITED = {"compat.Accelerator", "compat.Qwen2ForCausalLM_RingAttn"}  # with their arguments
MAGICS = {
    "dist_init": "-n --num-processes --device --devices --share-devices --nodes --address --name",
    "distributed": "-n --num-processes --ranks --background --profile --restarts",
    "rank": "--background",
    "dist_push": "",
    "dist_pull": "--rank --all",
    "dist_status": "",
    "dist_wait": "",
    "dist_interrupt": "",
    "dist_reset": "",
    "dist_shutdown": "",
    "dist_metrics": "--clear --runs",
    "dist_debug": "--rank",
}


@pytest.mark.parametrize("name", CALLS)
def test_a_released_call_still_binds(name):
    home, path = (
        (compat, name.split(".")[1:]) if "compat." in name else (dtrain_nb, name.split("."))
    )
    assert path[0] in home.__all__
    parameters = inspect.signature(reduce(getattr, path, home)).parameters
    by_place, _, by_keyword = (part.split() for part in CALLS[name].partition("*"))
    placed = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL and p.name != "self"]
    assert placed[: len(by_place)] == by_place
    assert set(by_keyword) <= parameters.keys()
    required = {p.name for p in parameters.values() if p.default is p.empty}
    starred = {p.name for p in parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    assert required - starred <= {"self", *by_place, *by_keyword}


@pytest.mark.parametrize("name", sorted(CALLS.keys() - INHERITED))
def test_each_argument_is_documented_on_its_line(name):
    function = reduce(getattr, name.split("."), dtrain_nb)
    parameters = inspect.signature(function).parameters.values()
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    assert named - {"self"} <= {argument for argument, text in docments(function).items() if text}


def test_released_magics_keep_their_options():
    for magic, options in MAGICS.items():
        assert set(options.split()) <= set(re.findall(r"-[\w-]+", PARSERS[magic].format_help()))


def test_errors_keep_their_bases():
    for error in dtrain_nb.RankError, dtrain_nb.ConfigError, dtrain_nb.CheckpointError:
        assert issubclass(error, dtrain_nb.DtrainError)
    assert issubclass(dtrain_nb.ConfigError, ValueError)


def test_the_reference_lists_every_public_name():
    page = json.loads((Path(__file__).parents[1] / "nbs/guide/reference.ipynb").read_text("utf-8"))
    text = "".join(line for cell in page["cells"] for line in cell["source"])
    assert set(re.findall(r"\[`(\w+)`\]", text)) == {*dtrain_nb.__all__, *compat.__all__}


def test_written_scripts_still_find_their_pool():
    """Users keep what `dtrain script` wrote, and it calls these."""
    from dtrain_nb.cli.script_pool import ScriptPool

    called = (
        "barrier enter_notebook enter_ranks same alone share set_aside overwrite bring_back pull"
    )
    assert set(called.split()) <= vars(ScriptPool).keys()
