import os
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import openai


class Served(NamedTuple):
    process: subprocess.Popen
    url: str
    client: openai.OpenAI


@contextmanager
def served(*arguments, key=None, **popen):
    command = [sys.executable, "-m", "ggmlc", "serve", *map(str, arguments), "--port", "0"]
    environment = os.environ | ({"GGMLC_API_KEY": key} if key else {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment, **pipes, **popen) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            url = line.split()[-1]
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, http_client=direct) as client:
                yield Served(process, url, client)
        finally:
            process.kill()


def user(content):
    return [{"role": "user", "content": content}]
