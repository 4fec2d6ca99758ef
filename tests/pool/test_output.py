"""What the ranks print and display."""

import pytest

from dtrain_nb.pool.output import Output, Screen


def test_output_streams_before_the_cell_ends(kernel):
    cell = kernel.start("""
        %%distributed
        import os, time
        print("early", rank)
        print("unfinished", end="")
        while not os.path.exists("seen"): time.sleep(0.01)
    """)
    assert not cell.until("[0] early 0").until("[1] early 1").until("unfinished").done
    (kernel.folder / "seen").touch()
    assert not cell.wait().error


def test_identical_output_is_shown_once_even_when_one_rank_is_late(kernel):
    cell = kernel.ranks("import time; time.sleep(0.3 * rank); print('same'); print('same')")
    assert (
        cell.text.count("same") == 2
        and "[1] (repeated 2 outputs that another rank showed above)" in cell.text
    )


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import warnings; warnings.warn('careful')", "UserWarning: careful"),
        ("import logging; logging.getLogger('mine').error('logged')", "logged"),
        ("import ctypes; ctypes.CDLL(None).printf(b'from C');", "from C"),
        ("import os; os.write(2, b'raw \\xff bytes\\n');", "raw \ufffd bytes"),
        ("!echo from a shell", "from a shell"),
        ("from tqdm.auto import tqdm; list(tqdm(range(3)));", "3/3"),
        ("from tqdm.notebook import tqdm; list(tqdm(range(3)));", "3/3"),
        ("import asyncio; await asyncio.sleep(0); print('awaited')", "awaited"),
    ],
)
def test_every_kind_of_text_arrives(kernel, code, expected):
    cell = kernel.ranks(code)
    assert expected in cell.text and not cell.displays


@pytest.mark.parametrize(
    "first",
    [
        "old = tqdm(total=9, desc='old'); old.update(3)",
        "old = [tqdm(total=9, desc='old')]; old.append(old)",
        "old = iter(tqdm(range(9), desc='old')); next(old), next(old), next(old)",
        "def work():\n    bar = tqdm(total=9, desc='old'); bar.update(3); 1 / 0\nwork()",
    ],
)
def test_an_unfinished_bar_stays_under_its_own_cell(kernel, first):
    assert "old" in kernel.start(f"%%distributed\nfrom tqdm.auto import tqdm\n{first}").wait().text
    text = kernel.ranks("tqdm.write('note'); list(tqdm(range(2), desc='new')); old = None").text
    assert "note" in text and "2/2" in text and "old" not in text
    assert not kernel.ranks("import gc; gc.collect();").text


def test_a_bar_that_a_later_cell_advances_shows_there(kernel):
    kernel.ranks("from tqdm import tqdm; bar = tqdm(total=9); bar.update(3)")
    assert "5/9" in kernel.ranks("bar.update(2); bar.close()").text


def test_native_output_that_holds_the_gil_does_not_block(kernel):
    cell = kernel.ranks("import ctypes; ctypes.PyDLL(None).puts(b'x' * 3_000_000); print('past')")
    assert "past" in cell.text


def test_the_last_value_and_displays_arrive(kernel):
    shown = kernel.ranks("rank * 2").displays
    assert sorted(data["text/plain"] for data in shown) == ["[0] 0", "[1] 2"]
    cell = kernel.ranks("""
        from IPython.display import HTML
        handle = display(HTML("<b>first</b>"), display_id="note")
        dist.barrier()
        handle.update(HTML("<b>second</b>"))
    """)
    assert [data["text/html"] for data in cell.displays] == ["<b>first</b>"]
    assert cell.of("update_display_data")[-1]["data"]["text/html"] == "<b>second</b>"


def test_a_figure_arrives_once_and_in_order(kernel):
    cell = kernel.ranks("import matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert ["image/png" in data for data in cell.displays] == [True]
    cell = kernel.run("%%rank 0\nprint('before'); plt.plot([1]); plt.show(); print('after')")
    order = "".join(c.get("text", "FIGURE") for c in cell.of("stream", "display_data"))
    assert order.index("before") < order.index("FIGURE") < order.index("after")


def test_a_flood_is_cut_and_its_end_is_kept(kernel):
    cell = kernel.ranks("""
        for i in range(300): print("\\n".join(f"{rank} {i} {j}" for j in range(1000)))
        print("the end", rank)
    """)
    assert cell.text.count("\n") < 10_000 and "skipped" in cell.text
    assert "the end 0" in cell.text and "the end 1" in cell.text
    assert len(kernel.ranks("for i in range(200): print('x' * 100_000, end='')").text) < 200_000


class Recorder(Screen):
    def __init__(self):
        self.text, self.shown = "", []

    def write(self, stream, text):
        self.text += text

    def show(self, kind, content):
        self.shown.append(kind)


def test_an_unread_flood_takes_bounded_memory():
    output = Output(Recorder(), ranks=[0])
    for i in range(20_000):
        output.add(0, "text", "stderr", f"\r{i}%")
        output.add(0, "display", "display_data", {"data": {"image/png": str(i) * 2000}})
        update = {"data": {"text/plain": str(i)}, "transient": {"display_id": "a"}}
        if i % 100 == 0:
            output.add(0, "display", "update_display_data", update)
    output.finish()
    assert len(output.screen.shown) < 1500 and output.screen.shown.count("update_display_data") == 1
    assert output.screen.text.count("%") == 1 and "19999%" in output.screen.text


@pytest.mark.parametrize("late", [False, True])
def test_each_ranks_lines_stay_under_their_heading(late):
    output = Output(Recorder(), ranks=[0, 1])
    for rank in 0, 1:
        output.add(rank, "text", "stdout", f"weights:\n1{rank}\ngrads:\n2{rank}\n")
        if late:
            output.expect([], labels=True)
            output.flush()
    output.finish()
    heading, under = None, {}
    for line in output.screen.text.splitlines():
        word = line.split()[1]
        heading = word if word.endswith(":") else heading
        under[word] = heading
    assert [under[n] for n in ("10", "11", "20", "21")] == ["weights:"] * 2 + ["grads:"] * 2
