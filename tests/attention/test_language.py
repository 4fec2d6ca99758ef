"""Split language models against stock ones in one process."""

import copy
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model

from dtrain_nb import RankError, SequenceParallel
from dtrain_nb.attention.algorithms import passes
from dtrain_nb.attention.parallel import sequence_parallel_of
from dtrain_nb.models import chunked_loss as chunked
from tests import language_models, tiny
from tests.attention.models import gradients, group_rows, refused, relative, shard, step_error
from tests.attention.reference import SPLITTING, failures


def rows(kind="plain", batch=2, seq=23):
    ids, index = tiny.inputs("llama", batch, seq=seq)["input_ids"], torch.arange(seq)
    made = {"input_ids": ids, "labels": ids.clone()}
    pads = 3 + 4 * torch.arange(batch)[:, None]
    if kind in ("left", "right"):
        made["attention_mask"] = (index >= pads if kind == "left" else index < seq - pads).long()
        made["labels"][made["attention_mask"] == 0] = -100
    if kind == "packed":
        made["position_ids"] = index % (pads + 2)
    if kind == "few labels":
        made["labels"][0, :-2] = made["labels"][1:] = -100
    return made


def stock_loss(model, batch):
    labels = batch["labels"]
    if "attention_mask" in batch:  # the first real token is predicted by a pad
        labels = labels.masked_fill(batch["attention_mask"].cumsum(1) <= 1, -100)
    return model(**{**batch, "labels": labels}, use_cache=False).loss


def lm_error(build, batch, sp, **sharding):
    plain, model = build(), sp.apply(shard(build(), **sharding))
    output = model(**sp.shard(group_rows(sp, batch)))
    assert not {"logits", "cache", "past_key_values"} & output.keys()
    return step_error(model, output.loss, plain, stock_loss(plain, batch))


def other_model(prefix, **options):
    torch.manual_seed(0)
    config = {**tiny.build("llama").config.to_dict(), "head_dim": 8, "pad_token_id": 0}
    names = [name for name in config if name.endswith(("_size", "_heads", "_layers", "_range"))]
    sizes = {name: config[name] for name in (*names, "head_dim", "pad_token_id")}
    cls = getattr(transformers, f"{prefix}ForCausalLM")
    return cls(cls.config_class(**{**sizes, **options}))


@pytest.mark.parametrize("name", tiny.LANGUAGE)
def test_each_family_on_two_data_by_two_sequence_ranks(pools, name):
    def run():
        kinds = ("left", "packed", "few labels", "right")
        turn = tiny.LANGUAGE.index(name)
        return {
            algo: lm_error(
                lambda: tiny.build(name),
                rows(kinds[at - turn], 4),
                SequenceParallel(algo, degree=2),
            )
            for at, algo in enumerate(SPLITTING)
        }

    assert not failures(pools(4).call(run), 1e-5)


def test_windows_rotary_scaling_and_other_architectures(pools):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0], "factor": 4.0}
    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 20, **factors}
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    mixed = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    builders = {
        "window": lambda: tiny.build("mistral", sliding_window=5),
        "window in one layer": lambda: tiny.build("qwen2", **mixed),
        "dynamic": lambda: tiny.build("llama", max_position_embeddings=8, rope_parameters=dynamic),
        "longrope": lambda: tiny.build("llama", rope_parameters=longrope),
        "both ways": lambda: tiny.build("mistral", sliding_window=5, is_causal=False),
        "tied": lambda: tiny.build("llama", tie_word_embeddings=True),
        "scaled logits": lambda: other_model("Granite", logits_scaling=4.0),
        "a scale that is only named": lambda: other_model("Llama", logit_scale=2.0),
        "gemma3": lambda: other_model("Gemma3", sliding_window=6, final_logit_softcapping=2.0),
    }

    def run():
        sp = SequenceParallel("zigzag_ring_attn")
        errors = {name: lm_error(build, rows(), sp) for name, build in builders.items()}
        errors["packed window"] = lm_error(builders["window"], rows("packed"), sp)
        return errors | {"two tokens": lm_error(builders["tied"], rows(seq=2), sp)}

    assert not failures(pools(3).call(run), 1e-5)


def test_rotary_scaling_follows_the_longest_row_of_the_world(pools):
    def run():
        sp, batch = SequenceParallel("data_parallel"), rows("right")
        dynamic = {"rope_type": "dynamic", "factor": 4.0}
        plain = tiny.build("llama", max_position_embeddings=8, rope_parameters=dynamic)
        model = sp.apply(shard(copy.deepcopy(plain)))
        batch = {name: value[:, :20] for name, value in batch.items()}
        own = {k: v[:, : 20 - 4 * sp.data_rank] for k, v in group_rows(sp, batch).items()}
        return step_error(model, model(**sp.shard(own)).loss, plain, stock_loss(plain, batch))

    assert all(error < 1e-5 for error in pools(2).call(run))


@pytest.mark.parametrize("algo", ["zigzag_ring_attn", "ulysses_attn"])
def test_recompute_is_exact_and_keeping_attention_never_repeats_it(pools, algo):
    def run():
        results, sp, attend = {}, SequenceParallel(algo), passes.Forward.attend
        for mode in ("none", "attention", "selective", "full", "offload"):
            with patch.object(
                passes.Forward, "attend", autospec=True, side_effect=attend
            ) as counter:
                error = lm_error(lambda: tiny.build("llama"), rows("left"), sp, recompute=mode)
            results[mode] = error, counter.call_count
        return results

    for results in pools(2).call(run):
        errors, counts = zip(*results.values(), strict=True)
        assert all(error < 1e-5 for error in errors)
        assert counts[0] and [count / counts[0] for count in counts] == [1, 1, 1, 2, 2]


def test_lora_ddp_and_stock_checkpointing_in_any_order(pools):
    def with_lora(model):
        torch.manual_seed(0)
        targets = ["q_proj", "v_proj", "lm_head"]
        config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return get_peft_model(model, config)

    def checkpointing(model):
        tiny.enable_checkpointing(model)
        return model

    def run():
        sp, batch, errors = SequenceParallel("dist_flash_attn"), rows("packed"), {}
        ddp = torch.nn.parallel.DistributedDataParallel
        for name, steps in {
            "apply first": (sp.apply, with_lora, shard),
            "apply last": (with_lora, shard, sp.apply, sp.apply),
            "ddp": (checkpointing, with_lora, sp.apply, ddp),
        }.items():
            plain, model = with_lora(tiny.build("llama")), tiny.build("llama")
            for step in steps:
                model = step(model)
            assert sequence_parallel_of(model) is sp
            loss = model(**sp.shard(batch)).loss
            errors[name] = step_error(model, loss, plain, stock_loss(plain, batch))
        return errors

    assert not failures(pools(2).call(run), 1e-5)


def test_bf16_is_as_close_as_autocast_and_fp32_attention_reaches_the_ring(pools):
    def run():
        sp, batch = SequenceParallel("zigzag_ring_attn"), rows()
        plain, cast = tiny.build("llama"), tiny.build("llama")
        stock_loss(plain, batch).backward()
        with torch.autocast("cpu"):
            stock_loss(cast, batch).backward()
        errors, types = [relative(gradients(cast), gradients(plain))], []
        for wide in (False, True):
            options = {"mixed_precision_dtype": torch.bfloat16, "fp32_attention": wide}
            model = sp.apply(shard(tiny.build("llama"), **options))
            with patch.object(passes, "block_forward", side_effect=passes.block_forward) as kernel:
                model(**sp.shard(batch)).loss.backward()
            errors.append(relative(gradients(model), gradients(plain)))
            types.append(kernel.call_args.args[0].q.dtype)
        return errors, types

    (autocast, *ours), types = pools(2).call(run)[0]
    assert max(ours) < 2 * autocast and types == [torch.bfloat16, torch.float32]


def test_accumulating_by_hand_with_one_count(pools):
    def run():
        sp, batch, plain = SequenceParallel("ulysses_attn"), rows("right"), tiny.build("llama")
        model = sp.apply(shard(tiny.build("llama")))
        parts = [sp.shard({k: v[row : row + 1] for k, v in batch.items()}) for row in range(2)]
        count = sum(part["num_items_in_batch"] for part in parts)
        loss = sum(model(**{**part, "num_items_in_batch": count}).loss for part in parts)
        return step_error(model, loss, plain, stock_loss(plain, batch))

    assert all(error < 1e-5 for error in pools(2).call(run))


def test_a_failure_inside_the_ring_costs_one_call(pools):
    def step(failing_rank):
        def attend(*args):
            raise MemoryError("in the ring")

        sp = SequenceParallel("zigzag_ring_attn")
        failing = dist.get_rank() == failing_rank
        with patch.object(passes.Backward, "attend", attend if failing else passes.Backward.attend):
            return lm_error(lambda: tiny.build("llama"), rows(), sp)

    with pytest.raises(RankError, match="in the ring"):
        pools(3).call(step, 1)
    assert all(error < 1e-5 for error in pools(3).call(step, None))


def test_without_labels_the_ranks_logits_come_back(pools):
    def run():
        sp, model, ids = SequenceParallel("zigzag_ring_attn"), tiny.build("llama"), rows()["labels"]
        with torch.no_grad():
            stock, embeds = model(ids).logits, model.get_input_embeddings()(ids)
            inputs = sp.shard({"inputs_embeds": embeds, "sample_seed": torch.arange(2)})
            local = sp.apply(model)(**inputs).logits
        return relative(sp.layout(23).gather(local, 1), stock), local.shape[1]

    errors, lengths = zip(*pools(2).call(run), strict=True)
    assert max(errors) < 1e-5 and lengths == (11, 12)


def test_targets_that_the_user_has_shifted(pools):
    def run():
        sp, ids = SequenceParallel(), torch.arange(8)[None]
        for tokens in {"input_ids": ids}, {"inputs_embeds": torch.ones(1, 8, 32)}:
            inputs = sp.shard(tokens | {"shift_labels": ids * 3})
            assert inputs["labels"].equal(inputs["sequence_shard"].layout.split(ids * 3, 1))

    pools(2).call(run)


def test_a_batch_with_no_labels_at_all_has_loss_and_gradient_zero(pools):
    def run():
        sp, batch = SequenceParallel("ulysses_attn"), rows()
        model = sp.apply(shard(tiny.build("llama")))
        loss = model(**sp.shard({**batch, "labels": torch.full((2, 23), -100)})).loss
        loss.backward()
        return loss.item(), gradients(model).abs().max().item()

    assert pools(2).call(run) == [(0, 0)] * 2


def test_the_loss_never_holds_more_than_a_chunk_of_logits(monkeypatch):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 5 * tiny.VOCAB)
    sp, batch, plain = SequenceParallel("data_parallel"), rows(), tiny.build("llama")
    model, made, kept = tiny.build("llama"), [], []
    linear = model.lm_head.forward
    model.lm_head.forward = lambda states: made.append(len(states)) or linear(states)

    def keep(tensor):
        kept.append(weakref.ref(saved := tensor.detach()))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        loss = sp.apply(model)(**sp.shard(batch), return_dict=False)[0]
    assert max(made) == 5 and sum(made) == 44
    shapes = [tensor.shape for reference in kept if (tensor := reference()) is not None]
    assert shapes and not [shape for shape in shapes if shape[-1:] == (tiny.VOCAB,)]
    loss.backward()
    stock_loss(plain, batch).backward()
    assert relative(gradients(model), gradients(plain)) < 1e-5


@pytest.mark.parametrize("chunks", [1, 128, 1024])
def test_the_heads_gradient_is_as_exact_in_many_chunks_as_in_one(monkeypatch, chunks):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 2048 // chunks * 50)
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, 50).bfloat16(), torch.randn(1, 2048, 16).bfloat16() + 1
    targets, exact = torch.randint(5, (1, 2048)), copy.deepcopy(head).double()
    chunked.summed_loss(head, hidden, targets, 50).backward()
    logits = exact(hidden[0].double())
    torch.nn.functional.cross_entropy(logits, targets[0], reduction="sum").backward()
    assert (head.weight.grad - exact.weight.grad).norm() < 0.003 * exact.weight.grad.norm()


def test_only_this_model_changes_and_remove_restores_it():
    sp, model, batch = SequenceParallel("data_parallel"), tiny.build("llama"), rows()
    sibling, stock = type(model)(model.config), model(**batch).loss
    twin = copy.deepcopy(sp.apply(model))
    torch.testing.assert_close(model(**sp.shard(batch)).loss, stock)
    assert sibling(**batch).logits is not None
    assert sequence_parallel_of(sp.remove(model)) is None and model.config.use_cache
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(**batch).loss, stock)
    assert model.generate(batch["input_ids"], max_new_tokens=2, min_new_tokens=2).shape == (2, 25)
    torch.testing.assert_close(twin(**sp.shard(batch)).loss, stock)


def test_removing_the_split_from_a_copy_leaves_the_original():
    sp, model, batch = SequenceParallel("data_parallel"), tiny.build("llama"), rows()
    stock = model(**batch).loss
    twin = sp.remove(copy.deepcopy(sp.apply(model)))
    assert torch.equal(twin(**batch).loss, stock)
    torch.testing.assert_close(model(**sp.shard(batch)).loss, stock)


LLAMA4_WITHOUT_CHUNKS = {"no_rope_layers": [0, 0], "num_local_experts": 2}


@pytest.mark.parametrize(
    ("prefix", "options", "message"),
    [
        ("Gemma2", {}, r"logit capping \(attn_logit_softcapping\)"),
        ("Mamba", {}, "recurrent layers"),
        ("Llama", {"attention_dropout": 0.1}, "attention dropout"),
        ("Mixtral", {"output_router_logits": True}, "router loss"),
        ("GptOss", {"num_local_experts": 4}, "attention sinks"),
        ("Llama4", LLAMA4_WITHOUT_CHUNKS, "attn_temperature_tuning"),
        ("Bloom", {}, "attention interface"),
        ("OPT", {}, "positions that it works out"),
        ("Doge", {}, "reworks its attention mask"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(prefix, options, message):
    sp = SequenceParallel("data_parallel")
    with refused(message):
        sp.apply(other_model(prefix, **options))(**sp.shard(rows()))


def test_bad_calls_and_batches_are_refused_by_name():
    sp, batch = SequenceParallel("data_parallel"), rows()
    model, inputs, cache = (
        sp.apply(tiny.build("llama")),
        sp.shard(batch),
        transformers.DynamicCache(),
    )
    classifier = transformers.LlamaForSequenceClassification(tiny.build("llama").config)
    encoder = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=0))
    squared = sp.apply(tiny.build("llama"))
    squared.lm_head.register_forward_hook(lambda _, args, logits: logits.square())
    for message, call in [
        ("changes its logits", lambda: squared(**inputs)),
        ("pooler", lambda: sp.apply(encoder)),
        ("make a mask", lambda: model(**inputs, token_type_ids=inputs["input_ids"])),
        ("unsplit batch", lambda: model(**batch)),
        ("unsplit batch", lambda: model.model(batch["input_ids"])),
        ("KV cache", lambda: model(**inputs, past_key_values=cache)),
        ("KV cache", lambda: sp.shard({**batch, "cache": cache})),
        ("attention weights", lambda: model(**inputs, output_attentions=True)),
        ("logits_to_keep", lambda: model(**inputs, logits_to_keep=1)),
        ("attention_mask", lambda: model(**inputs, attention_mask=torch.ones(2, 23))),
        ("Labels must go through", lambda: model(**{**inputs, "labels": batch["labels"][:, 1:]})),
        ("split already", lambda: sp.shard(inputs)),
        ("takes a dict", lambda: sp.shard(batch["input_ids"])),
        ("either input_ids", lambda: sp.shard(tiny.inputs("wan"))),
        ("no token", lambda: sp.shard({"input_ids": torch.zeros(2, 0)})),
        ("token_type_ids", lambda: sp.shard({**batch, "token_type_ids": batch["labels"]})),
        (
            "must be a tensor",
            lambda: sp.shard({**batch, "attention_mask": torch.ones(2, 1, 23, 23)}),
        ),
        ("use sp.layout", lambda: sp.apply(torch.nn.Linear(2, 2))),
        ("a head that isn't", lambda: sp.apply(classifier)),
    ]:
        with refused(message):
            call()
    assert model(**inputs).loss.isfinite()


def test_all_ranks_refuse_when_one_group_disagrees(pools):
    def run():
        sp, batch = SequenceParallel("ulysses_attn", degree=2), rows()
        last = dist.get_rank() == 3
        with refused("Ranks 2 and 3 differ in input_ids"):
            sp.shard({**batch, "input_ids": batch["input_ids"].roll(int(last), 1)})
        with refused("labels must be a tensor of shape"):
            sp.shard({**batch, "labels": batch["labels"][:, int(last) :]})
        with refused("NO_SHARD"):
            sp.apply(tiny.build("llama"))(**sp.shard(batch))
        return True

    assert all(pools(4).call(run))


@pytest.mark.gpu
@pytest.mark.parametrize("algo", SPLITTING)
def test_a_language_model_is_exact_on_nccl(pools, algo):
    def run():
        batch = {key: value.cuda() for key, value in rows("left", 4, seq=301).items()}
        sp = SequenceParallel(algo, degree=2)
        return lm_error(lambda: tiny.build("llama").cuda(), batch, sp, recompute="attention")

    assert all(error < 1e-4 for error in pools(4, "cuda").call(run))


def test_a_router_loss_is_refused_when_a_text_config_asks_for_it():
    sp = SequenceParallel("data_parallel")
    model = language_models.llava(transformers.MixtralConfig, output_router_logits=True)
    with refused("router loss"):
        sp.apply(model)(**sp.shard(rows()))


def test_auto_finds_the_heads_in_a_text_config(pools):
    def run():
        sp = SequenceParallel()
        sp.apply(language_models.llava())
        return sp.algo

    assert pools(2).call(run) == ["ulysses_attn"] * 2
