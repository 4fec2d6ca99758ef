"""The oracle: a kernel without ranks that runs the same cells, in the same folder."""

import os
import re
import time
from itertools import count

_seconds = count(int(time.time()), 2)


def edit(file, text):
    """Python and autoreload go by a file's time, and a test edits faster than that is exact."""
    file.write_text(text)
    os.utime(file, (now := next(_seconds), now))


class TwoKernels:
    def __init__(self, kernel, plain):
        self.kernel, self.plain, self.cells = kernel, plain, []

    def run(self, *cells):
        """A cell that starts with "D " is distributed. Both must print the same, and succeed."""
        for cell in cells:
            self.cells.append(cell)
            code = cell.removeprefix("D ")
            expected = self.plain.start(code)
            done = self.kernel.start(code if code == cell else f"%%distributed\n{code}").wait()
            story = "\n".join(self.cells)
            assert not expected.wait().error + done.error, story + expected.error + done.error
            text = re.sub(r"(?m)^\[[-01]+\] ", "", done.text)
            assert text == expected.text, f"{story}\nOurs:  {text}Plain: {expected.text}"
        return expected.text.strip()

    def show(self, expression):
        """The text of `expression`, once it is seen to be the same on both ranks and in `plain`."""
        alike = "_all = [0, 0]; dist.all_gather_object(_all, _text); assert len(set(_all)) == 1"
        return self.run(
            f"D _text = repr(({expression}))\n"
            f"if 'world_size' in globals(): {alike}\n"
            "if not globals().get('rank'): print(_text)"
        )
