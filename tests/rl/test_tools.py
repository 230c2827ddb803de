import asyncio
import time

import pytest
from aiohttp import web
from PIL import Image

from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import RolloutConfig
from mcore_rl.rollout.tools.calculator import calculator
from mcore_rl.rollout.tools.parsing import Call, parse_calls
from mcore_rl.rollout.tools.sandbox import Sandbox
from mcore_rl.rollout.tools.tool import FunctionTool
from mcore_rl.rollout.tools.toolbox import Toolbox, load_tools
from tests.rl.helpers import prompt


def book(city: str, nights: int, price: float, late: bool = False, guests: list[str] | None = None) -> dict:
    """Book a room."""
    return {"nights": nights}


def xml(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


async def answer(tools, text, row=None, **config):
    box = Toolbox([FunctionTool(one) if callable(one) else one for one in tools], RolloutConfig(**config))
    await box.reset(row or prompt())
    step = await box.step(text)
    return [message["content"] for message in step.messages], {key: n for key, n in step.counts.items() if n}


def test_what_the_template_writes_parses_back_with_its_types(renderer):
    schema = FunctionTool(book).schema
    arguments = {"city": "1984", "nights": 2, "price": 9.5, "late": True, "guests": ["A\nB", "C"]}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "book", "arguments": arguments}}]}
    text = renderer.render([{"role": "user", "content": "?"}, turn]).rpartition("</think>")[2]
    assert parse_calls(text, {"book": schema}) == [Call("book", arguments)]
    assert schema["function"]["parameters"]["required"] == ["city", "nights", "price"]


def test_the_json_form():
    text = '<tool_call>\n{"name": "calculator", "arguments": {"expression": "6*7"}}\n</tool_call>'
    assert asyncio.run(answer([calculator], text)) == (["42"], {"tool_calls": 1})


def stall() -> str:
    time.sleep(5)


@pytest.mark.parametrize(
    ("text", "reply", "count"),
    [
        ("<tool_call>{oops</tool_call>", "malformed", "malformed_calls"),
        (xml("book")[:-3], "</tool_call> is missing", "malformed_calls"),
        (xml("book", city="x", nights="two", price=1), "nights must be of type integer", "malformed_calls"),
        (xml("search"), "no tool search", "unknown_tools"),
        (xml("book", city="x"), "nights", "tool_errors"),
        (xml("calculator", expression="1/0"), "ZeroDivisionError", "tool_errors"),
        (xml("calculator", expression="len('a')"), "only numbers", "tool_errors"),
        (xml("calculator", expression="9**9**9"), "too large", "tool_errors"),
        (xml("stall"), "took more than 1 s", "tool_timeouts"),
        (xml("calculator", expression="10**400"), "[cut after 400 of 401 characters]", "cut_outputs"),
    ],
)
def test_trouble_goes_back_to_the_model_and_is_counted(text, reply, count):
    replies, counts = asyncio.run(answer([book, calculator, stall], text, tool_timeout=1, tool_output_chars=400))
    assert reply in replies[0]
    assert (counts["tool_calls"], counts[count]) == (1, 1)


def test_parallel_calls_run_at_once_and_answer_in_order():
    barrier = asyncio.Barrier(2)

    async def meet(name: str) -> str:
        await barrier.wait()
        return name

    assert asyncio.run(answer([meet], xml("meet", name="a") + xml("meet", name="b"), tool_timeout=5))[0] == ["a", "b"]


def test_a_tool_may_return_an_image():
    image = Image.new("RGB", (32, 32))

    def look() -> list:
        return ["Here", image]

    (content,), _ = asyncio.run(answer([look], xml("look")))
    assert content == [{"type": "text", "text": "Here"}, {"type": "image", "image": image}]


def test_an_untyped_function_is_refused():
    with pytest.raises(UserError, match="x has no type"):
        FunctionTool(lambda x: x)


VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Check(BaseTool):
    truths = {}

    async def create(self, instance_id=None, **kwargs):
        self.truths["id"] = kwargs["create_kwargs"]["truth"]
        return "id", ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=self.config["word"] + str(parameters["guess"] == self.truths[instance_id])), 0.5, {}

    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]
"""
VERL_YAML = """
tools:
  - class_name: my_verl_tool.Check
    config: {type: native, word: "Right: "}
    tool_schema:
      type: function
      function: {name: check, parameters: {type: object, properties: {guess: {type: integer}}}}
"""


def test_verls_tools_run_without_verl(tmp_path):
    (tmp_path / "my_verl_tool.py").write_text(VERL_TOOL)
    (tmp_path / "tools.yaml").write_text(VERL_YAML)
    tools = load_tools(str(tmp_path / "tools.yaml"))
    row = prompt(extra_info={"tools_kwargs": {"check": {"create_kwargs": {"truth": 7}}}})
    assert asyncio.run(answer(tools, xml("check", guess=7), row)) == (
        ["Right: True"],
        {"tool_calls": 1, "check/reward": 0.5},
    )
    assert not tools[0]._tool.truths


def test_the_sandbox_limits_its_calls_and_retries_only_the_servers_failures():
    tries, load = [], {"now": 0, "most": 0}

    async def run_code(request):
        body = await request.json()
        assert body.keys() == {"code", "language", "run_timeout", "memory_limit_MB"}
        tries.append(code := body["code"])
        load["now"] += 1
        load["most"] = max(load.values())
        await asyncio.sleep(0.1)
        load["now"] -= 1
        if code == "busy" and tries.count(code) == 1:
            return web.Response(status=503)
        if code == "broken":
            return web.json_response({"status": "SandboxError", "message": "no pod"})
        result = {"status": "Finished", "return_code": int(code == "bug"), "stdout": code, "stderr": ""}
        return web.json_response({"status": "Failed" if code == "bug" else "Success", "run_result": result})

    async def scenario():
        application = web.Application()
        application.router.add_post("/run_code", run_code)
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        tool = Sandbox(f"http://127.0.0.1:{runner.addresses[0][1]}", concurrency=2, retries=1)
        replies, _ = await answer(
            [tool], "".join(xml("run_code", code=code) for code in ("ok", "busy", "bug", "broken"))
        )
        await runner.cleanup()
        return replies

    *replies, failed = asyncio.run(scenario())
    assert replies == ["ok", "busy", "bug\n[exit status 1]"]
    assert "no pod" in failed
    assert (sorted(tries), load["most"]) == (["broken", "broken", "bug", "busy", "busy", "ok"], 2)
