"""The ranks see what one process would, or a cell says which name differs."""

import random
import re

import pytest
from IPython.extensions import autoreload

from tests.kernel import Kernel
from tests.pool.namespace.plain import TwoKernels, edit


class Both:
    """Runs each cell in the notebook or on its ranks, and in one plain namespace."""

    def __init__(self, kernel):
        self.kernel, self.plain, self.notices, self.cells = kernel, {"__name__": "plain"}, "", []

    def run(self, cell):
        """A cell that starts with "D " is distributed. Returns whether it had the same effect."""
        self.cells.append(cell)
        code, failure = cell.removeprefix("D "), ""
        try:
            exec(code, self.plain)
        except Exception as error:
            failure = type(error).__name__
        done = self.kernel.start(code if code == cell else f"%%distributed\n{code}").wait()
        self.notices += done.text
        return failure in done.error if failure else not done.error

    def agree_on(self, expression):
        try:
            expected = repr(eval(expression, self.plain))
        except NameError:
            return self.run(f"D {expression}")
        return self.run(f"D assert repr({expression}) == {expected!r}")


HOLDER = "class Holder:\n    def __init__(self, cfg): self.cfg = cfg"
SETTINGS = "import dataclasses\n@dataclasses.dataclass\nclass Options:\n    lr: float = 1"
EXACT = {
    "dict in an object": ([HOLDER, "c = {'lr': 1}", "D t = Holder(c)", "c['lr'] = 2"], "t.cfg"),
    "nested": (["c = {'a': [1]}", "D t = c['a']", "c['a'].append(2)"], "t, c"),
    "nested, replaced": (["c = {'a': [1]}", "D t = c['a']", "c['a'] = [2]"], "t, c"),
    "under a new name": (["c = [1]", "D t = c", "u, c = c, []", "D c", "u.append(2)"], "t, c"),
    "shared across cells": (["c = [1]; u = [c]", "D c.append(2)"], "u"),
    "patched class": ([HOLDER, "D t = Holder(1)", "Holder.f = lambda self: 2"], "t.f()"),
    "patched class of a changed instance": (
        [HOLDER, "t = Holder(1)", "D t.cfg = 3", "Holder.__len__ = lambda self: self.cfg"],
        "len(t)",
    ),
    "function defined again": (
        [
            SETTINGS,
            "c = Options()",
            "def f(c): return c.lr",
            "D f(c)",
            "def f(c): return -c.lr",
            "D f(c)",
            "c.lr = 8",
        ],
        "f(c)",
    ),
    "default argument": (["def f(k=1): return k", "D t = f", "f.__defaults__ = (2,)"], "t()"),
    "default factory": (
        [
            "import collections; c = collections.defaultdict(int)",
            "D t = [c]",
            "c.default_factory = None",
        ],
        "t[0].default_factory",
    ),
    "keywords of a partial": (
        [
            "import functools; c = functools.partial(dict, lr=1)",
            "D t = [c]",
            "c.keywords['lr'] = 2",
        ],
        "t[0]()",
    ),
    "slots": (
        [
            "class S:\n    __slots__ = ('a', 'b')",
            "c = S(); c.a = 1",
            "D t = [c]",
            "del c.a; c.b = 2",
        ],
        "hasattr(t[0], 'a'), t[0].b",
    ),
    "tensor view": (["import torch; c = torch.zeros(3)", "D t = c[1:]", "c += 1"], "t"),
    "array view": (["import numpy; c = numpy.zeros(3)", "D t = c[1:]", "c += 1"], "t"),
    "model under an optimizer": (
        [
            "import torch; c = torch.nn.Linear(1, 1)",
            "D t = torch.optim.SGD(c.parameters())",
            "c.bias.data.fill_(3); c.eval()",
        ],
        "t.param_groups[0]['params'][1].item(), c.training",
    ),
    "opaque": (["import random; c = random.Random(0)", "D c", "c.seed(1)"], "c.getstate()[1][:3]"),
    "opaque, inside": (
        ["import io; c = {'f': io.BytesIO()}; u = (c['f'],)", "D c, u", "c['f'].write(b'x')"],
        "c['f'].getvalue(), u[0] is c['f']",
    ),
    "long list": (
        ["c = [[n] for n in range(2000)]", "D t = {'rows': c}", "c[7][0] = 0"],
        "t['rows'][7]",
    ),
    "import": (["D from json import loads as c", "from pickle import loads as c"], "c.__module__"),
    "empty loop": (["c = 1", "D c", "c = 2", "D for i in range(0): c = 9"], "c"),
    "failed cell": (["c = 1", "D c", "c = 2", "D c = 1; 1 / 0"], "c"),
    "deleted": (["c = 1", "D c", "del c"], "c"),
    "deleted on the ranks": (["c = 1", "D del c"], "c"),
    "same value again": (["c = 1", "D c = c * 10", "c = 1"], "c"),
    "same value in a branch, twice": (["c = 1", *["D c = 2", "if True: c = 1", "D c"] * 2], "c"),
    "branch not taken": (["c = 1", "D c = 2", "if False: c = 1"], "c"),
    "same value in a loop": (["c = 1", "D c = 2", "for c in range(2): pass"], "c"),
    "same value in an expression": (["c = 1", "D c = 2", "if (c := 1): pass"], "c"),
    "same value before an error": (["c = u = 1", "D c = u = 2", "c = 1; u = 1 // 0"], "c, u"),
    "same import again": (["import re as c", "D c = 2", "if True: import re as c"], "c.I"),
    "star import again": (["from cmath import *", "D tau = 3", "from cmath import *"], "tau"),
    "global statement": (
        ["c = 1", "def f():\n    global c\n    c = 1", "D c", "c = 2", "D f()"],
        "c",
    ),
    "cached_property": (
        ["import functools\nclass C:\n    @functools.cached_property\n    def p(self): return [4]"],
        "C().p",
    ),
    "singledispatch": (
        [
            "import functools\n@functools.singledispatch\ndef f(x): return 'any'",
            "D f(1)",
            "@f.register\ndef _(x: int): return 'int'",
        ],
        "f(1), f('')",
    ),
    "shared closure": (
        [
            "def make(n):\n    def up():\n        nonlocal n; n += 1\n    return up, lambda: n",
            "a, b = make(0)",
            "D a()",
        ],
        "b()",
    ),
    "recursive closure": (
        ["def make():\n    def g(n): return n and n + g(n - 1)\n    return g", "f = make()"],
        "f(3)",
    ),
    "wraps": (
        [
            "import functools, json; c = 1\n@functools.wraps(json.loads)\ndef f(): return c",
            "D f()",
            "c = 5",
        ],
        "f()",
    ),
    "attribute dict": (
        ["class A(dict):\n    def __init__(self): self.__dict__ = self", "c = A()", "D c['k'] = 7"],
        "c.k",
    ),
    "tensor's attributes, hook and gradient": (
        [
            "import torch; c = torch.ones(1, requires_grad=True); c.tag = 1; c.sum().backward()",
            "_ = c.register_hook(lambda grad: grad * 5)",
            "D c.sum().backward()",
        ],
        "c.grad, c.tag",
    ),
    "hook after sending": (
        [
            "import torch; c = torch.ones(1, requires_grad=True)",
            "D t = [c]",
            "_ = c.register_hook(torch.neg)",
            "D t[0].sum().backward()",
        ],
        "c.grad",
    ),
    "hooks from both sides": (
        [
            "import torch; c = torch.nn.Identity()",
            "for _ in range(50): c.register_forward_hook(lambda m, i, out: out + 1)",
            "D for _ in range(5000): c.register_forward_hook(lambda *_: None)",
        ],
        "c(0)",
    ),
    "edited and deleted": (["c = [1]", "D t = [c]", "c.append(2)", "del c"], "t"),
    "large, edited and deleted": (
        ["import numpy; c = numpy.zeros(100_000)", "D t = [c]", "c += 1; del c"],
        "t[0][0]",
    ),
    "torch.backends": (
        ["import torch\nfrom torch.backends import cuda\ndef f(): return cuda.is_built()"],
        "f()",
    ),
}


def apart(text, suffix):
    """The kernel is shared, so each case gets names of its own."""
    return re.sub(r"(?<![.'])\b([abctuf])\b(?!')", rf"\1_{suffix}", text)


@pytest.mark.parametrize("case", EXACT)
def test_the_ranks_see_what_one_process_would(kernel, case):
    (cells, expression), both, suffix = EXACT[case], Both(kernel), list(EXACT).index(case)
    assert all(both.run(apart(cell, suffix)) for cell in cells)
    assert both.agree_on(apart(expression, suffix)) and "`" not in both.notices


TOLD = {
    "both in place": ["c = [1]", "D c.append(2)", "c.append(3)", "D c"],
    "assigned what it had": ["c = {'lr': 1}", "D c['lr'] = 5", "c['lr'] = 1", "D c"],
    "perhaps bound by a function, twice": [
        "c = 1\ndef f(wanted):\n global c\n if wanted: c = 1",
        *["D c = 10", "f(True)", "D assert c == 10"] * 2,
    ],
    "perhaps bound by a function that catches": [
        "c = 1\ndef f():\n global c\n try: c = 1 // 0\n except Exception: pass",
        *["D c = 10", "f()", "D assert c == 10"],
    ],
    "perhaps bound by a generator": [
        "c = 1\ndef f():\n global c\n c = 1\n yield",
        *["D c = 10", "f();", "D assert c == 10"],
    ],
    "trained, then None": [
        "import torch; c = torch.nn.ReLU()",
        "D c.eval()",
        "c = None",
        "D c(torch.ones(1))",
    ],
    "derived from an old value": ["c = 1", "D c = 10", "u = c + 1"],
    "read through a function": ["c = 1", "def f(): return c", "D c = 10", "u = f()"],
    "opaque and held": ["import random; c = random.Random(0)", "D t = [c]", "c.seed(1)", "D t"],
    "an item of a long list": [
        "c = [{'n': n} for n in range(2000)]",
        "D t = c[rank::2]",
        "c[0]['n'] = 5",
        "D assert c[0]['n'] == 5",
    ],
    "changed and dropped": ["c = []; u = [c]", "D c.append(1); del c", "D u"],
    "no longer sendable": ["c = {}", "D t = c", "c['lock'] = threading.Lock()", "D t"],
}


@pytest.mark.parametrize("case", TOLD)
def test_or_the_last_cell_names_the_difference(kernel, case):
    suffix = f"told{list(TOLD).index(case)}"
    for cell in TOLD[case]:
        cell = apart(cell, suffix)
        said = (kernel.ranks(cell[2:]) if cell.startswith("D ") else kernel.run(cell)).text
    assert f"`c_{suffix}`" in said
    kernel.ranks(f"c_{suffix} = None")
    assert kernel.ranks("pass").text == ""


@pytest.mark.parametrize(("fix", "value"), [("push", {"lr": 2}), ("pull", {"lr": 3, "seen": 1})])
def test_a_push_or_a_pull_ends_a_conflict(kernel, fix, value):
    kernel.run("both = {'lr': 1}")
    kernel.ranks("holder = [both]; both['seen'] = 1")
    kernel.run("both['lr'] = 2")
    assert "`both`" in kernel.ranks("holder").text
    kernel.run(f"%dist_{fix} both" + "\nboth['lr'] = 3" * (fix == "pull"))
    assert kernel.ranks(f"assert holder == [{value}] and holder[0] is both").text == ""


def test_an_edit_of_a_pulled_value_spares_ranks_that_differ(kernel):
    kernel.ranks("mine = [rank]")
    kernel.run("%dist_pull mine\nmine.append(9)")
    assert "`mine`" in kernel.ranks("assert mine == [rank]").text
    kernel.ranks("mine = mine")


def test_an_edit_of_a_pulled_value_reaches_ranks_that_agree(kernel):
    kernel.ranks("alike = [1]")
    kernel.run("%dist_pull alike\nalike.append(2)")
    assert kernel.ranks("assert alike == [1, 2]").text == ""


def test_binding_a_name_anew_ends_a_conflict(kernel):
    kernel.run("anew = [1]")
    kernel.ranks("anew.append(2)")
    kernel.run("anew.append(3); anew = []")
    assert kernel.ranks("assert anew == []").text == ""


def test_a_model_family_reaches_the_ranks_unnamed(kernel):
    kernel.run("""
        from dtrain_nb.models.family import Family
        class Gates(Family):
            name, classes = "gate", ("GLU",)
    """)
    kernel.ranks("""
        from dtrain_nb.models.registry import family_of
        assert family_of(torch.nn.GLU()).name == "gate"
    """)


def test_a_timed_cell_binds_like_any_other(kernel):
    kernel.run("timed = 1")
    kernel.ranks("timed *= 10")
    kernel.run("%%time\ntimed = 1")
    assert kernel.ranks("assert timed == 1").text == ""


def test_a_function_binds_a_global_to_the_value_it_had(kernel):
    kernel.run("def reset_pace():\n    global pace\n    pace = 1\nreset_pace()")
    for _ in range(2):
        kernel.ranks("pace = 2")
        kernel.run("reset_pace()")
        assert kernel.ranks("assert pace == 1").text == ""


def test_a_stock_model_and_its_tokenizer(kernel):
    kernel.run("""
        import tokenizers, torch, transformers as hf
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
        stock_tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
        sizes = dict(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
        llama = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=8))
        logits = llama(torch.ones(1, 2).long()).logits.detach()
    """)
    said = kernel.ranks("""
        assert torch.equal(llama(torch.ones(1, 2).long()).logits, logits)
        _ = stock_tokenizer(["b"], padding=True, truncation=True, max_length=2)
    """).text
    said += kernel.run("_ = stock_tokenizer('b', truncation=True, max_length=3)").text
    said += kernel.run("stock_tokenizer.add_tokens('c'); del words\n%dist_pull llama").text
    assert said + kernel.ranks("assert len(stock_tokenizer) == 3").text == ""


def test_a_read_during_a_background_cell_is_told_when_the_ranks_are_idle(kernel):
    kernel.run("progress = []")
    waiting = "import os, time\nwhile not os.path.exists('on'): time.sleep(0.01)"
    kernel.ranks(f"progress.append(1)\n{waiting}", "--background")
    assert kernel.run("count = len(progress)").text == ""
    assert "`progress`" in kernel.run("open('on', 'w').close()\n%dist_wait").text


def test_a_sweep_in_one_ordinary_cell(kernel):
    kernel.ranks("swept = []")
    cell = kernel.run("""
        setup = {}
        for setup["lr"] in 1, 2:
            for width in 3, 4:
                get_ipython().run_cell_magic("distributed", "", "swept += [setup['lr'] * width]")
    """)
    assert cell.text == "" and kernel.ranks("assert swept == [3, 4, 6, 8]").text == ""


def test_a_sweep_that_binds_the_same_value_each_time(kernel):
    kernel.run("""
        for _ in range(2):
            start = 1
            get_ipython().run_cell_magic("distributed", "", "assert start == 1; start += 1")
    """)


NAMES = "abc"
WRITES = [
    *("{x} = [{n}]", "{x} = {{'k': [{n}]}}", "{x} = Box({y})", "{x} = {y}", "{x} = ({y}, {n})"),
    *("{x} = {n}", "{x} = inner({y})", "del {x}", "for _i in range({n}): {x} = [{n}]"),
    *("{x} = [{n}]; 1 / 0", "touch({x}, {n})", "touch(inner({x}), {n})", "Box.scale = {n}"),
    *("{x} = lambda: {n}", "if {n}: {x} = 1"),
]
TOOLS = """
class Box:
    scale = 0
    def __init__(self, item): self.item, self.n = item, 0
    def __repr__(self): return f"Box({show(self.item)}, {self.n}, {self.scale})"
def show(v):
    if isinstance(v, tuple): return [show(item) for item in v]
    return v() if callable(v) else repr(v)
def inner(v):
    return v.item if isinstance(v, Box) else v["k"] if isinstance(v, dict) else (
        v[0] if isinstance(v, tuple) else v)
def touch(v, n):
    if isinstance(v, list): v.append(n)
    elif isinstance(v, dict): v[n] = n
    elif isinstance(v, Box): v.n += n + 1
"""


def random_cells(seed):
    """With an even seed the ranks only take hold of things, so nothing can conflict."""
    rng = random.Random(seed)
    cells = [f"{name} = Box([0])" for name in NAMES]
    for _ in range(10):
        x, y, n = rng.choice(NAMES), rng.choice(NAMES), rng.randrange(3)
        write = rng.choice(WRITES).format(x=x, y=y, n=n)
        hold = rng.choice(["D t = {y}", "D u = inner({y})", "D f = Box({y})"]).format(y=y)
        cells.append(rng.choice([write, write, hold, f"D {write}" if seed % 2 else hold]))
    return cells


@pytest.mark.parametrize("seed", range(30))
def test_random_sequences_of_cells(kernel, seed):
    both, suffix = Both(kernel), f"r{seed}"
    both.run(TOOLS)
    same = [both.run(apart(cell, suffix)) for cell in random_cells(seed)]
    same += [both.agree_on(f"show({name}_{suffix})") for name in "tufabc"]
    told = re.search(rf"`(\w_{suffix}|Box)`", both.notices)
    assert all(same) or (told and seed % 2), "\n".join([*both.cells[1:], both.notices])
    assert seed % 2 or not told, both.notices
    kernel.ranks(" = ".join([*(f"{name}_{suffix}" for name in NAMES), "Box", "None"]))


LIB = """
import dataclasses, torch
LR = {lr}
TABLE = torch.Size([{whole}])
def plain(): return {plain}, LR
def make(): return lambda: LR
@torch.no_grad()
def sample(): return {sample}, LR
@dataclasses.dataclass
class Net:
    width: int = 0
    def forward(self): return {forward}, LR
"""
PARTS = ["lr", "whole", "plain", "sample", "forward"]  # autoreload can't patch `whole`


class Library(TwoKernels):
    """Cells that use a file. In them, a name that ends in `_` is this test's own."""

    def __init__(self, kernel, plain, suffix):
        super().__init__(kernel, plain)
        self.suffix, self.values, self.edits = suffix, dict.fromkeys(PARTS, 0), 0
        self.run("edit lr")

    def run(self, *cells):
        text = ""
        for cell in cells:
            if cell.startswith("edit "):
                self.edits += 1
                self.values[cell.removeprefix("edit ")] = self.edits
                edit(self.kernel.folder / f"lib_{self.suffix}.py", LIB.format(**self.values))
                self.cells.append(cell)
            else:
                text = super().run(re.sub(r"(?<=[a-zA-Z])_\b", f"_{self.suffix}", cell))
        return text


@pytest.fixture(scope="module")
def plain(kernel):
    with Kernel(kernel.folder) as plain:
        yield plain


@pytest.fixture
def lib(kernel, plain):
    library = Library(kernel, plain, len(list(kernel.folder.glob("lib_*.py"))))
    library.run("import importlib\n%reload_ext autoreload")
    yield library
    library.run("%autoreload 0")


EVERYTHING = "lib_.plain(), lib_.sample(), lib_.Net().forward(), lib_.TABLE"


def test_autoreload_keeps_assignments_and_classes_and_reaches_decorated_functions(lib):
    lib.run("%autoreload 2", "import lib_; from lib_ import Net as Net_, sample as sample_")
    lib.run("lib_.LR = 0.5", "D net_ = Net_(); sample_()", "edit sample", "edit forward")
    shown = lib.show(
        "sample_(), net_.forward(), isinstance(net_, Net_), isinstance(net_, lib_.Net)"
    )
    if hasattr(autoreload, "DeduperReloader"):  # before IPython 9, the whole file runs again
        assert shown == "((2, 0.5), (3, 0.5), True, True)"
    lib.run("edit lr")
    assert lib.show("lib_.LR") == "4"
    lib.run("D lib_.LR = 7", "pass")
    assert lib.show("lib_.LR") == "7"


@pytest.mark.parametrize("side", ["", "D "], ids=["notebook", "ranks"])
@pytest.mark.parametrize("mode", ["0", "1", "2", "3", "skipped"])
def test_each_mode_of_autoreload(lib, mode, side):
    if mode == "3" and not hasattr(autoreload.ModuleReloader, "autoload_obj"):
        pytest.skip("IPython 7 has no mode 3")
    lib.run("%autoreload 2\n%aimport -lib_" if mode == "skipped" else f"%autoreload {mode}")
    lib.run(f"{side}import lib_; from lib_ import LR as LR_", "D net_ = lib_.Net()")
    for step in "edit plain", "edit lr", "%autoreload", "%aimport lib_", "edit whole":
        lib.run(step)
        lib.show(f"{EVERYTHING}, LR_, net_.forward(), isinstance(net_, lib_.Net)")


@pytest.mark.parametrize("reload", ["importlib.reload(lib_);", "%autoreload"])
def test_a_reload_is_no_change_to_the_objects_from_a_file(lib, reload):
    lib.run("import lib_; net_, many_ = lib_.Net(), [lib_.Net() for _ in range(2000)]")
    lib.run("held_ = [lib_.plain, lib_.Net]", "D net_.width = many_[0].width = 3; theirs_ = held_")
    lib.run("edit whole", "edit plain", reload)
    assert lib.show("net_.width, many_[0].width") == "(3, 3)"
    lib.run("held_[0] = lib_.plain")
    assert lib.show("theirs_[0]()") == "(3, 1)"


def test_the_ranks_run_the_text_that_the_notebook_loaded(lib):
    lib.run("import lib_", "edit lr")
    assert lib.show("lib_.LR") == "1"
    lib.run("importlib.reload(lib_);", "edit lr")
    assert lib.show("lib_.LR") == "2"
    lib.run("D importlib.reload(lib_);")
    assert lib.show("lib_.LR") == "3"


def test_a_closure_from_a_file_sees_its_module_change(lib):
    lib.run("import lib_; closure_ = lib_.make()", "D closure_();", "lib_.LR = 0.5")
    assert lib.show("closure_()") == "0.5"


def test_loading_autoreload_again_reloads_nothing(lib):
    lib.run("import lib_", "D lib_.LR;", "edit lr", "%reload_ext autoreload")
    assert lib.show("lib_.LR") == "1"


IMPORT_HERE = "from lib_ import Net as Net_, plain as plain_, sample as sample_"
IMPORT_THERE = "D from lib_ import Net as Kind_, plain as other_"
FILE_CELLS = [
    *(f"edit {part}" for part in PARTS),
    *("lib_.LR = {n}", "D lib_.LR = -{n}", "if True: lib_.LR = 1"),
    *(IMPORT_HERE, IMPORT_THERE),
    *("ours_ = Net_({n})", "ours_ = lib_.Net({n})", "ours_.width += 1"),
    *("D theirs_ = Net_({n})", "D theirs_ = Kind_({n})", "D theirs_ = ours_"),
    *("importlib.reload(lib_);", "%autoreload", "%autoreload 0", "%autoreload 2"),
]
SEEN = (
    f"{EVERYTHING}, plain_(), sample_(), other_(), [(net.width, net.forward(), "
    "[isinstance(net, cls) for cls in (Net_, Kind_, lib_.Net)]) for net in (ours_, theirs_)]"
)


@pytest.mark.parametrize("seed", range(8))
def test_random_sequences_of_cells_and_edits(lib, seed):
    rng = random.Random(seed)
    lib.run(f"%autoreload {seed % 3}", "%aimport lib_", IMPORT_HERE, "ours_ = Net_()")
    # These come before the ranks import the file.
    lib.run(*rng.choices(["edit whole", "edit plain", "%autoreload"], k=seed % 4))
    lib.run(f"{IMPORT_THERE}; theirs_ = Kind_()")
    for n in range(1, 16):
        lib.run(rng.choice(FILE_CELLS).format(n=n * 10))
        if n % 5 == 0:
            lib.show(SEEN)
