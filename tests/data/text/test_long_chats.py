"""A chat of many tool calls is labelled from its recent messages, with the same result."""

import pytest

from dtrain_nb.data.text import chat
from tests.data.text.common import TEMPLATES, make_tokenizer


def agent_run(calls):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(calls):
        if number % 7 == 0:
            messages.append({"role": "user", "content": f"Question {number}"})
        function = {"name": "look", "arguments": {"at": f"page {number}"}}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        # An empty result has no marker, so the prompt after it can't be reused.
        messages.append({"role": "tool", "name": "look", "content": ""})
    return chat.Chat([*messages, {"role": "assistant", "content": "Done."}])


@pytest.fixture(params=["qwen2", "llama3"])
def labeller(request):
    return chat.Labeller(chat.Template(make_tokenizer(TEMPLATES[request.param])))


def test_recent_messages_give_the_labels_of_all_messages(labeller, monkeypatch):
    abridged = labeller.render(agent_run(40), everything=False)
    monkeypatch.setattr(chat, "_RECENT", 10**6)
    assert abridged == labeller.render(agent_run(40), everything=False)
    assert len(abridged.answers) == 41


def test_the_messages_rendered_grow_in_proportion_to_the_calls(labeller, monkeypatch):
    render, sizes = labeller.template.render, []

    def counting(messages, *args, **kwargs):
        sizes.append(len(messages))
        return render(messages, *args, **kwargs)

    def messages_rendered(calls):
        sizes.clear()
        labeller.render(agent_run(calls), everything=False)
        return sum(sizes)

    monkeypatch.setattr(labeller.template, "render", counting)
    assert messages_rendered(200) < 5 * messages_rendered(50)  # quadratic would be 16 times
