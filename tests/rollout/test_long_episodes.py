"""An agent's long episode costs the endpoint the same at each turn, and gets the prompts that a server would build."""

import json
import re
from copy import deepcopy
from http.client import HTTPConnection
from urllib.parse import urlparse

import pytest

from mcore_rl.data.renderer import Renderer
from mcore_rl.rollout.agents import serving
from mcore_rl.rollout.agents.recent import RecentRequest
from mcore_rl.rollout.agents.session import Session
from tests.data.test_templates import template_of
from tests.support.scripted import CALL, assert_trained_as_sampled

FUNCTION = {"name": "calculator", "description": "Multiplies.", "parameters": {"type": "object", "properties": {}}}
SETTINGS = ["rollout.max_context=200000", "rollout.max_new_tokens=200000", "rollout.agent_history=template"]


def poster(given):
    connection = HTTPConnection(urlparse(given.base_url).netloc)

    def post(path, **body):
        connection.request("POST", f"/v1/{path}", json.dumps(body), {"Authorization": f"Bearer {given.api_key}"})
        return json.load(connection.getresponse())

    return post


def chat(post, replies):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    for reply in replies:
        answer = post("chat/completions", messages=messages, tools=[{"type": "function", "function": FUNCTION}])
        messages.append(turn := answer["choices"][0]["message"])
        messages += [{"role": "tool", "tool_call_id": one["id"], "content": "7"} for one in turn.get("tool_calls", ())]
        messages += [{"role": "user", "content": reply}] if reply else []


def responses(post, replies):
    added, previous, tools = "Go.", None, [{"type": "function"} | FUNCTION]
    for reply in replies:
        answer = post("responses", instructions="Be brief.", input=added, previous_response_id=previous, tools=tools)
        added = [{"type": "function_call_output", "call_id": answer["output"][-1]["call_id"], "output": "7"}]
        added += [{"role": "user", "content": reply}] if reply else []
        previous = answer["id"]


def anthropic(post, replies):
    messages, tools = [{"role": "user", "content": "Go."}], [{"name": "calculator", "input_schema": {"type": "object"}}]
    for reply in replies:
        body = {"model": "policy", "max_tokens": 999, "system": "Be brief.", "messages": messages, "tools": tools}
        blocks = post("messages", **body)["content"]
        result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "7"}
        said = [result, {"type": "text", "text": reply}] if reply else [result]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": said}]


def prompts(scripted, api, replies, script=lambda _: CALL, **others):
    (episode,), asked = scripted(lambda given: api(poster(given), replies), *SETTINGS, script=script, **others)
    assert len(asked) == len(replies)
    return episode, asked


def without_short_cuts(monkeypatch):
    monkeypatch.setattr(RecentRequest, "_continued", lambda *_: None)
    monkeypatch.setattr(Session, "_follows_last", lambda *_: None)


@pytest.mark.parametrize("api", [chat, responses, anthropic])
def test_reading_only_what_is_new_gives_the_same_prompts(scripted, monkeypatch, api):
    replies = [""] * 11 + ["And <|im_end|>?"] * 4 + [""] * 5
    episode, asked = prompts(scripted, api, replies)
    assert_trained_as_sampled(episode, asked)
    without_short_cuts(monkeypatch)
    assert [one.prompt for one in prompts(scripted, api, replies)[1]] == [one.prompt for one in asked]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "qwen4", "nemotron_3_nano", "llama3_1"])
def test_so_it_does_with_published_templates(scripted, monkeypatch, name):
    tokenizer = deepcopy(scripted.renderer.tokenizer)
    tokenizer.chat_template, tokenizer.name_or_path = template_of(name), name
    tokenizer.add_tokens(re.findall(r"<\|[^<> ]*\|>", tokenizer.chat_template), special_tokens=True)
    tokenizer.bos_token = "<|endoftext|>"

    def talk(post, replies):
        messages = [{"role": "user", "content": "Go."}]
        for role in replies:
            answer = post("chat/completions", messages=messages, chat_template_kwargs={"enable_thinking": False})
            messages += [answer["choices"][0]["message"], {"role": role, "content": "On.", "tool_call_id": "a"}]

    def run():
        roles = ["tool"] * 11 + ["user"] * 9 + ["tool"] * 5
        return [one.prompt for one in prompts(scripted, talk, roles, lambda _: "7", renderer=Renderer(tokenizer))[1]]

    quick = run()
    without_short_cuts(monkeypatch)
    assert run() == quick


@pytest.mark.parametrize("api", [chat, responses, anthropic])
def test_the_messages_that_are_read_and_rendered_grow_as_the_turns_do(scripted, monkeypatch, api):
    seen, render, read = [], Renderer.render, serving.parse_chat_messages
    monkeypatch.setattr(Renderer, "render", lambda *all, **named: seen.append(len(all[1])) or render(*all, **named))
    monkeypatch.setattr(
        serving, "parse_chat_messages", lambda *all, **named: seen.append(len(all[0])) or read(*all, **named)
    )
    episode, _ = prompts(scripted, api, [""] * 100)
    assert len(episode.samples) == 1 and sum(seen) < 40 * 100  # the whole chat each time would be 30,000
