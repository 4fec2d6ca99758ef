"""Modules, their settings and the environment follow the notebook."""

from dtrain_nb import Pool


def test_environment_variables(kernel):
    kernel.run("%env DTRAIN_TEST_NAME=first\n%env RANK=7")
    check = (
        "import os; assert os.environ['RANK'] == str(rank); name = os.getenv('DTRAIN_TEST_NAME')"
    )
    kernel.ranks(f"{check}; assert name == 'first'")
    kernel.run("import os; del os.environ['DTRAIN_TEST_NAME'], os.environ['RANK']")
    kernel.ranks(f"{check}; assert name is None")
    kernel.run("%env NCCL_DTRAIN_TEST=1")
    assert "NCCL_DTRAIN_TEST only when they start" in kernel.ranks("pass").text


CONFIG = """
level, TABLE = 1, {"lr": 1}
class Net:
    depth = 1
def set_level(value):
    global level
    level = value
"""


def test_assignments_into_modules(kernel):
    (kernel.folder / "configured.py").write_text(CONFIG)
    kernel.ranks("import configured as theirs")
    kernel.run("""
        import configured, torch
        from configured import Net
        configured.level = 2
        configured.TABLE["lr"] = 3
        Net.depth = 4
        torch.backends.cudnn.benchmark = True
    """)
    assert not kernel.ranks("""
        assert (theirs.level, theirs.TABLE, theirs.Net.depth) == (2, {"lr": 3}, 4)
        assert torch.backends.cudnn.benchmark
        theirs.level = 9
    """).text
    kernel.ranks("assert theirs.level == 9")
    kernel.run("configured.level = 2; del Net.depth; torch.backends.cudnn.benchmark = False")
    kernel.ranks("assert theirs.level == 2 and not hasattr(theirs.Net, 'depth')")
    kernel.run("configured.set_level(5)")
    assert kernel.ranks("assert theirs.level == 5").text == ""
    kernel.run("configured.TABLE.update(warmup=1)")
    assert "`configured.TABLE` has changed" in kernel.ranks("pass").text


def test_only_assignments_that_ran_count(kernel):
    (kernel.folder / "branched.py").write_text(CONFIG)
    kernel.run("import branched\nfrom branched import TABLE\ndef patch(): branched.Net.depth = 7")
    kernel.ranks("branched.level = 5")
    kernel.run("if not branched: branched.level = 0")
    kernel.run("patch()")
    kernel.run("%%time\nimport sys; sys.argv = ['train']; TABLE['lr'] = 9")
    assert not kernel.ranks("""
        assert (branched.level, branched.Net.depth, branched.TABLE) == (5, 7, {"lr": 9})
        assert sys.argv == ["train"]
    """).text


def test_setting_a_variable_again(kernel):
    for cell in "import os; os.environ['DTRAIN_MODE'] = 'a'", "%env DTRAIN_MODE=a":
        kernel.run(cell)
        kernel.ranks("import os; assert os.getenv('DTRAIN_MODE') == 'a'")
        kernel.ranks("os.environ['DTRAIN_MODE'] = 'b'")


def test_what_the_ranks_cant_follow_holds_up_no_cell(kernel):
    kernel.run("import types; unlisted = types.ModuleType('unlisted'); unlisted.lr = 2")
    assert "`unlisted.lr` can't be set" in kernel.ranks("pass").text
    (kernel.folder / "fragile.py").write_text("K = 1")
    kernel.run("import fragile, importlib")
    kernel.ranks("fragile.K")
    (kernel.folder / "fragile.py").write_text("K = 22")
    kernel.run("importlib.reload(fragile)")
    assert kernel.ranks("assert fragile.K == 22").text == ""
    (kernel.folder / "fragile.py").write_text("import os; assert 'RANK' not in os.environ")
    kernel.run("importlib.reload(fragile)")
    assert "keep the old `fragile`" in kernel.ranks("pass").text
    assert kernel.ranks("pass").text == ""


def versions(kernel, name):
    for version in 1, 22, 333:
        source = f"class Net:\n    def version(self): return {version}"
        (kernel.folder / f"{name}.py").write_text(source)
        yield version


def test_a_name_from_a_reloaded_file(kernel):
    for version in versions(kernel, "reloaded"):
        if version == 1:
            kernel.ranks("from reloaded import Net")
        else:
            kernel.run("import importlib, reloaded; importlib.reload(reloaded)")
            kernel.run("from reloaded import Net")
        kernel.ranks(f"assert Net().version() == {version}")


def test_autoreload_follows_a_file_that_only_the_ranks_import(kernel):
    kernel.run("%load_ext autoreload\n%autoreload 2")
    try:
        for version in versions(kernel, "followed"):
            if version == 1:
                kernel.ranks("from followed import Net; followed_net = Net()")
            kernel.ranks(f"assert Net().version() == followed_net.version() == {version}")
    finally:
        kernel.run("%autoreload 0")


def test_what_a_pool_is_pushed_is_a_copy(pools):
    pool: Pool = pools(2)
    losses = [1]
    pool.push(before=losses)
    losses.append(2)
    pool.push(after=losses)
    assert pool.pull("before") == [1] and pool.pull("after") == [1, 2]


def test_assigning_a_longer_name_hides_no_change_to_a_shorter_one(kernel):
    (kernel.folder / "levelled.py").write_text(CONFIG)
    kernel.run("import levelled")
    kernel.ranks("levelled.TABLE;")
    kernel.run("levelled.TABLE.update(warmup=1)")
    kernel.run("levelled.TABLE_SIZE = 5")
    assert "`levelled.TABLE` has changed" in kernel.ranks("pass").text
