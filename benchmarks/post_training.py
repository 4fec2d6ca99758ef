"""DPO, distillation and GRPO of SmolLM2-135M with a LoRA, beside TRL.

python -m benchmarks.post_training [steps] [rounds]
"""

import gc
import random
import sys
import time
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtrain_nb as dt
from benchmarks.report import Row, report
from benchmarks.text_workloads import MODEL, chats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
CONFIG = dt.FSDPConfig("NO_SHARD", mixed_precision_dtype=DTYPE if DEVICE == "cuda" else None)
TEACHER = "HuggingFaceTB/SmolLM2-135M"
PAIRS, CHATS, GROUP, NEW_TOKENS = 4, 8, 8, 48  # in a step
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)


def lora():
    return LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


def pairs(count):
    """Prompts and answers of log-normal lengths, about 55 words each."""
    words, draw = [w for w in " ".join(topics.values()).split() if w.isalpha()], random.Random(0)

    def turn(role):
        start, length = draw.randrange(len(words) - 400), int(draw.lognormvariate(3.8, 0.6))
        return [{"role": role, "content": " ".join(words[start : start + min(length + 1, 400)])}]

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{name: turn(role) for name, role in roles.items()} for _ in range(count)]


def ours(loss_fn, make_data, steps):
    model = dt.load_sharded(AutoModelForCausalLM, MODEL, CONFIG, lora=lora(), dtype=DTYPE)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-6, fused=True)
    trainer = dt.Trainer(model, optimizer, loss_fn, make_data(model), max_grad_norm=1.0)
    return partial(trainer.fit, steps)


def theirs(trainer_class, config_class, folder, rows, steps, given=None, **options):
    from datasets import Dataset

    config = config_class(
        folder,
        max_steps=steps,
        gradient_checkpointing=False,
        bf16=DEVICE == "cuda",
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = trainer_class(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=TOKENIZER,
        peft_config=lora(),
        **given or {},
    )
    return trainer.train


def dpo(side, folder, steps, micro):
    rows = pairs(PAIRS * steps)
    if side == "ours":
        dataset = dt.encode_text(TOKENIZER, rows, folder, max_length=1024)
        data = dt.make_loader(dataset, PAIRS, grad_accumulation=PAIRS // micro)
        return ours(dt.dpo_loss, lambda _: data, steps)
    from trl import DPOConfig, DPOTrainer

    sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": PAIRS // micro}
    return theirs(DPOTrainer, DPOConfig, folder, rows, steps, **sizes)


def distillation(side, folder, steps, micro):
    rows = list(chats(CHATS * steps))
    if side == "ours":
        teacher = dt.load_sharded(AutoModelForCausalLM, TEACHER, CONFIG, frozen=True, dtype=DTYPE)
        # The peer learns only a chat's last answer.
        rows = [{"prompt": r["messages"][:-1], "completion": r["messages"][-1:]} for r in rows]
        dataset = dt.encode_text(TOKENIZER, rows, folder, max_length=1024, pack=False)
        data = dt.make_loader(dataset, CHATS, grad_accumulation=CHATS // micro)
        return ours(partial(dt.distillation_loss, teacher=teacher), lambda _: data, steps)
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    given = {"teacher_model": AutoModelForCausalLM.from_pretrained(TEACHER, dtype=DTYPE)}
    sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": CHATS // micro}
    return theirs(GKDTrainer, GKDConfig, folder, rows, steps, given, lmbda=0.0, beta=0.0, **sizes)


def grpo(side, folder, steps, micro):
    rows = [{"prompt": row["prompt"]} for row in pairs(2 * steps)]
    if side == "ours":

        def length(prompts, answers):
            return [len(answer) for answer in answers]

        options = {"prompts_per_step": 2, "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
        options |= {"tokenizer": TOKENIZER, "grad_accumulation": 2 * GROUP // micro}
        data = partial(dt.make_rollouts, prompts=rows, reward_fn=length, **options)
        return ours(dt.grpo_loss, data, steps)
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        return [len(answer[0]["content"]) for answer in completions]

    options = {"num_generations": GROUP, "max_completion_length": NEW_TOKENS}
    options["per_device_train_batch_size"] = micro
    options["gradient_accumulation_steps"] = 2 * GROUP // micro
    return theirs(GRPOTrainer, GRPOConfig, folder, rows, steps, {"reward_funcs": reward}, **options)


def seconds(train):
    gc.collect()
    start = time.perf_counter()
    train()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_mib(train):
    """The most that tensors take during `train`, above what they took before it."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(sizes).cumsum(0).max()) / 2**20


# The job, its samples in a step, the peer's micro-batches to try, and the targets.
JOBS = {
    "DPO, a pair": (dpo, PAIRS, (1, PAIRS), 2, 2),
    "Distillation, a chat": (distillation, CHATS, (1, CHATS), 1.3, 2),
    "GRPO, a sample": (grpo, 2 * GROUP, (GROUP,), 1.5, None),
}


def main(steps=16 if DEVICE == "cuda" else 2, rounds=1):
    rows, fastest = [], []
    with TemporaryDirectory() as folder:
        for side in "ours", "theirs":  # for imports and kernels
            dpo(side, folder, 1, 1)()
        for what, (job, size, micros, speed_target, memory_target) in JOBS.items():
            cases = [("ours", size), *(("theirs", micro) for micro in micros)]
            times = [[seconds(job(s, folder, steps, m)) for s, m in cases] for _ in range(rounds)]
            mine, *peers = (median(column) / (size * steps) for column in zip(*times, strict=True))
            micro = micros[peers.index(min(peers))]
            fastest.append(str(micro))
            rows.append(Row(what, mine, min(peers), "TRL", "s", speed_target))
            if memory_target:
                peaks = [peak_mib(job(side, folder, 1, micro)) for side in ("ours", "theirs")]
                name = f"{what.partition(',')[0]}, peak memory above the weights"
                rows.append(Row(name, *peaks, "TRL", "MiB", memory_target))
    method = (
        f"SmolLM2-135M-Instruct with a LoRA of rank 16 on all linear layers, in one process, in "
        f"{'bf16' if DEVICE == 'cuda' else 'fp32'}, with no activation checkpointing. {steps} "
        f"steps of {PAIRS} pairs, {CHATS} chats, or 2 prompts with {GROUP} answers of up to "
        f"{NEW_TOKENS} tokens. Lengths are log-normal. DPO is in its first epoch, so the reference "
        "runs. The teacher is SmolLM2-135M, and the peer for it is GKDTrainer on the given "
        "answers. TRL runs without vLLM, in the fastest micro-batches of those tried: "
        f"{', '.join(fastest)} samples. Memory is that of the tensors in one step, with those "
        "micro-batches on both sides."
    )
    report("post_training", rows, method, DEVICE)


if __name__ == "__main__":
    if torch.cuda.device_count() > 1:
        print("The peer would use every card. Choose one with CUDA_VISIBLE_DEVICES.")
        sys.exit()
    main(*map(int, sys.argv[1:]))
