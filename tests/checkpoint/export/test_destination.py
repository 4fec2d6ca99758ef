"""An export replaces only an earlier export, and a kill at any moment leaves one of them whole."""

import os
import shutil
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from dtrain_nb import Checkpointer, ConfigError, export_pretrained, fsdp_wrapper
from dtrain_nb.checkpoint.export import pretrained
from dtrain_nb.checkpoint.storage.files import make_header
from tests import tiny
from tests.checkpoint.export.test_export import with_lora
from tests.checkpoint.helpers import contents, dtrain, names_in

LLAMA = tiny.model_class("llama")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(model, out, words, tmp_path, *flags, **options):
    """Both the function and the command refuse, and change no file."""
    Checkpointer(tmp_path / "run", {"model": model}).save(1, blocking=True)
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match=words):
        export_pretrained(model, out, **options)
    with pytest.raises(ConfigError, match=words):
        dtrain("export", tmp_path / "run", out, *flags)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("llama", {}),
        ("llama", {"max_shard_size": "30KB"}),
        ("flux", {}),
        ("flux", {"safe_serialization": False}),
        ("flux", {"variant": "fp16"}),
    ],
    ids=str,
)
def test_a_download_is_not_replaced(tmp_path, name, saved):
    tiny.build(name).save_pretrained(tmp_path / "base", **saved)
    assert_refused(tiny.build(name, 1), tmp_path / "base", "not from an earlier export", tmp_path)


@pytest.mark.parametrize(
    ("build", "file"),
    [
        (lambda: tiny.build("llama"), "config.json"),
        (lambda: tiny.build("llama"), "generation_config.json"),
        (lambda: torch.nn.Linear(1, 1), "model.safetensors"),
        (lambda: torch.nn.Linear(1, 1), "pytorch_model.bin"),
        (lambda: with_lora("llama", "wrap"), "adapter_config.json"),
        (lambda: with_lora("flux", "inject"), "pytorch_lora_weights.safetensors"),
    ],
)
def test_a_file_of_the_users_is_not_replaced_or_hidden(tmp_path, build, file):
    (tmp_path / file).write_text("mine")
    assert_refused(build(), tmp_path, f"holds {file}", tmp_path)


def test_an_export_that_the_user_has_saved_over_is_theirs(tmp_path):
    export_pretrained(tiny.build("llama"), tmp_path / "out")
    tiny.build("llama", 1).save_pretrained(tmp_path / "out")
    assert_refused(tiny.build("llama"), tmp_path / "out", "not from an earlier export", tmp_path)


def test_a_comfyui_file_goes_beside_others_and_over_none(tmp_path):
    model, loras = with_lora("flux", "inject"), tmp_path / "loras"
    loras.mkdir()
    save_file({"weight": torch.ones(1)}, loras / "theirs.safetensors", {"format": "pt"})
    for _ in range(2):
        export_pretrained(model, loras / "mine.safetensors", format="comfyui")
    assert names_in(loras) == ["mine.safetensors", "theirs.safetensors"]
    for out in loras / "theirs.safetensors", tmp_path / "run/step-00000001/rank-00000.safetensors":
        assert_refused(model, out, "not from an", tmp_path, "--format", "comfyui", format="comfyui")


def test_an_adapter_stays_out_of_its_download(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "base")
    assert_refused(with_lora("llama", "wrap"), tmp_path / "base", "add this adapter", tmp_path)


@pytest.mark.parametrize(("name", "part"), [("llama", ""), ("flux", "transformer")])
def test_a_merged_model_never_replaces_its_base_though_that_was_an_export(tmp_path, name, part):
    out = export_pretrained(tiny.build(name), tmp_path / "base" / part)
    base = tiny.model_class(name).from_pretrained(tmp_path / "base", subfolder=part)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "to_q"]))
    assert_refused(model, out, "holds the base model", tmp_path, "--merge", merge=True)
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(ConfigError, match="holds the base model"):
        dtrain("export", tmp_path / "run", moved / part, "--merge", "--base", moved)
    for _ in range(2):
        export_pretrained(model, moved / "merged", merge=True)


def test_all_ranks_are_refused_before_they_gather(pools, tmp_path):
    def run():
        model = fsdp_wrapper(tiny.build("llama"))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="earlier"):
            patch.delattr("dtrain_nb.checkpoint.export.pretrained.whole_tensor")
            export_pretrained(model, tmp_path)

    tiny.build("llama").save_pretrained(tmp_path)
    pools(2).call(run)


def test_a_url_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, url = with_lora("flux", "inject"), "s3://bucket/model"
    for format in "pretrained", "comfyui", "dcp":
        assert_refused(model, url, "is a URL", tmp_path, "--format", format)
    with pytest.raises(ConfigError, match="is a URL"):
        dtrain("import", "run", url)
    assert names_in(tmp_path) == ["run"]


def same(first, second):
    first, second = contents(first), contents(second)
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


WRITES = {"open", "write", "mkdir", "rename", "replace", "link", "symlink", "unlink", "rmdir"}


def after_each_write(export, out):
    """Copies of `out` after each call that changed it: what a kill there would have left."""
    copies, seen = [], []

    def copy(frame, event, function):
        if event == "c_return" and function.__name__ in WRITES:
            state = {path: (path.lstat().st_ino, path.lstat().st_size) for path in out.rglob("*")}
            if state not in seen:
                seen.append(state)
                copies.append(shutil.copytree(out, f"{out}-{len(seen)}", symlinks=True))

    sys.setprofile(copy)
    try:
        export()
    finally:
        sys.setprofile(None)
    return [out.with_name(os.path.basename(copy)) for copy in copies]


def whole(name, seed, shards, **config):
    model = tiny.build(name, seed, **config)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    return model, {"max_shard_size": int(size / (shards - 0.5))}


def adapter(seed, alpha):
    base = tiny.build("llama")
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(lora_alpha=alpha, init_lora_weights=False)), {}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("llama", lambda: whole("llama", 0, 1), lambda: whole("llama", 1, 1)),
        ("llama", lambda: whole("llama", 0, 2), lambda: whole("llama", 1, 2)),
        ("llama", lambda: whole("llama", 0, 1), lambda: whole("llama", 1, 2, rms_norm_eps=0.1)),
        ("pixart", lambda: whole("pixart", 0, 2), lambda: whole("pixart", 1, 1, norm_eps=0.1)),
        ("llama", lambda: adapter(0, alpha=8), lambda: adapter(1, alpha=32)),
    ],
    ids=["one file", "shards", "to shards", "from shards", "adapter"],
)
def test_a_kill_at_every_write_leaves_the_old_export_or_the_new(tmp_path, name, old, new):
    def output(model):  # it depends on the config as well as on the weights
        with torch.no_grad():
            return tiny.output_of(model.eval()(**tiny.inputs(name)))

    def loaded(folder):
        if isinstance(new, PeftModel):
            return output(PeftModel.from_pretrained(tiny.build(name), folder))
        return output(type(new).from_pretrained(folder))

    (old, old_options), (new, options), out = old(), new(), tmp_path / "out"
    export_pretrained(old, out, **old_options)
    (out / "tokenizer.json").write_text("mine")
    outputs, found = [output(old), output(new)], []
    for left in after_each_write(lambda: export_pretrained(new, out, **options), out):
        Checkpointer(left, {"extra": {}}).save(1, blocking=True)  # which clears leftovers
        shutil.rmtree(left / "step-00000001")
        result = loaded(left)
        found.append([torch.allclose(result, one, atol=1e-5) for one in outputs].index(True))
        export_pretrained(new, left, **options)
        assert names_in(left) == names_in(out) and not any(map(os.path.islink, left.iterdir()))
        assert {p.name: data for p, data in files_in(left).items()} == {
            p.name: data for p, data in files_in(out).items()
        }
    assert found == sorted(found) and set(found) == {0, 1}
    assert (out / "tokenizer.json").read_text() == "mine"


def test_without_links_a_kill_leaves_no_mixture_and_the_next_export_works(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError("This mount has no links")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    (old, options), (new, _), out = whole("pixart", 0, 2), whole("pixart", 1, 2), tmp_path / "out"
    export_pretrained(old, out, **options)
    for left in after_each_write(lambda: export_pretrained(new, out, **options), out):
        if (left / "config.json").exists() and list(left.glob("*.index.json")):
            loaded = type(new).from_pretrained(left)
            assert same(loaded, old) or same(loaded, new)
        export_pretrained(new, left, **options)
        assert names_in(left) == names_in(out) and same(type(new).from_pretrained(left), new)


@pytest.mark.parametrize("max_shard_size", ["5GB", "30KB"])
def test_an_export_of_release_0_1_0_is_replaced(tmp_path, monkeypatch, max_shard_size):
    with monkeypatch.context() as patch:  # it wrote no mark
        patch.setattr(pretrained, "make_header", lambda specs, _: make_header(specs, {}))
        export_pretrained(tiny.build("llama"), tmp_path, max_shard_size=max_shard_size)
    export_pretrained(tiny.build("llama", 1), tmp_path)
    assert same(LLAMA.from_pretrained(tmp_path), tiny.build("llama", 1))
    assert names_in(tmp_path) == ["config.json", "generation_config.json", "model.safetensors"]
