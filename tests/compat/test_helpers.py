import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
from accelerate import DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers import AutoConfig, dynamic_module_utils
from transformers.integrations import deepspeed

import dtrain_nb
from dtrain_nb import ConfigError, compat
from dtrain_nb.compat import (
    deepspeed_zero_init_disabled_context_manager,
    import_from_transformers_modules,
)


def test_every_listed_name_is_there():
    assert sorted(compat._HOMES) == sorted(compat.__all__)
    assert all(callable(getattr(compat, name)) for name in compat.__all__)
    assert compat.contain_invalid_grad is dtrain_nb.contain_invalid_grad


def test_names_load_on_first_use():
    code = "import sys; from dtrain_nb.compat import remove_excess_checkpoints; "
    code += "assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_is_distributed_training_without_a_group(monkeypatch):
    for size, wanted in [("", False), ("1", False), ("2", True)]:
        monkeypatch.setenv("WORLD_SIZE", size)
        assert compat.is_distributed_training() is wanted


def test_no_zero_managers_without_a_plugin():
    assert deepspeed_zero_init_disabled_context_manager() == []


def test_zero_init_is_off_inside_and_back_after_an_error(monkeypatch):
    # accelerate's real plugin and transformers' real switch, which work without DeepSpeed itself.
    plugin = DeepSpeedPlugin(zero_stage=3, zero3_init_flag=True)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    deepspeed.set_hf_deepspeed_config(plugin.hf_ds_config)
    state = {"distributed_type": DistributedType.DEEPSPEED, "deepspeed_plugins": plugin}
    monkeypatch.setattr(PartialState, "_shared_state", dict(state))
    monkeypatch.setattr(AcceleratorState, "_shared_state", state | {"_mixed_precision": "no"})

    managers = deepspeed_zero_init_disabled_context_manager()
    assert deepspeed.is_deepspeed_zero3_enabled()
    with pytest.raises(ZeroDivisionError), ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        assert not deepspeed.is_deepspeed_zero3_enabled() and not plugin.is_zero3_init_enabled()
        raise ZeroDivisionError
    assert deepspeed.is_deepspeed_zero3_enabled() and plugin.is_zero3_init_enabled()


CODE = """
from transformers import PretrainedConfig
from .sizes import WIDTH

class MyConfig(PretrainedConfig):
    model_type = "mine"
    default_width = WIDTH
"""


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(folder, width=64):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "my_code.py").write_text(CODE)
        (folder / "sizes.py").write_text(f"WIDTH = {width}\n")
        config = {"model_type": "mine", "auto_map": {"AutoConfig": "my_code.MyConfig"}}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    yield write
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_local_class_is_the_one_that_transformers_builds(tmp_path, write_model):
    folder = write_model(tmp_path / "my model-v1.5")
    found = import_from_transformers_modules(folder, "my_code.py", "MyConfig")
    assert found is import_from_transformers_modules(str(folder), "my_code", "MyConfig")
    assert type(AutoConfig.from_pretrained(folder, trust_remote_code=True)) is found
    assert found.default_width == 64
    write_model(folder, width=128)
    assert import_from_transformers_modules(folder, "my_code", "MyConfig").default_width == 128


def test_hub_code_runs_only_when_trusted(tmp_path, write_model):
    repository, commit = tmp_path / "hub" / "models--example--model", "a" * 40
    write_model(repository / "snapshots" / commit)
    options = {"cache_dir": tmp_path / "hub", "local_files_only": True, "revision": commit}
    arguments = "example/model", "my_code", "MyConfig"
    with pytest.raises(ConfigError, match="trust_remote_code=True"):
        import_from_transformers_modules(*arguments, **options)
    assert not (tmp_path / "modules").exists()
    found = import_from_transformers_modules(*arguments, trust_remote_code=True, **options)
    assert found.default_width == 64


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        ("modeling", "MyConfig", "has no modeling.py.*my_code.py, sizes.py"),
        ("my_code", "Mine", "no class 'Mine'.*MyConfig"),
        ("../my_code", "MyConfig", "inside the model's folder"),
    ],
)
def test_wrong_names_say_what_there_is(tmp_path, write_model, file, name, message):
    with pytest.raises(ConfigError, match=message):
        import_from_transformers_modules(write_model(tmp_path / "model"), file, name)
