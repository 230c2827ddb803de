"""The endpoint benchmark's command. It runs in a sandbox, so it has only the standard library."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

messages = json.loads(Path("/task/messages.json").read_text())
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
for _ in range(int(sys.argv[1])):
    body = json.dumps({"model": os.environ["MODEL"], "messages": messages}).encode()
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as response:
        text = json.load(response)["choices"][0]["message"]["content"] or ""
    shell = subprocess.run("tee -a notes | wc", shell=True, input=text.encode(), capture_output=True, check=True)
    messages.append({"role": "assistant", "content": text})
    messages.append({"role": "tool", "tool_call_id": "0", "content": shell.stdout.decode()})
