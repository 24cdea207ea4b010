"""bolt-serve on a free loopback port, and a plain client for it."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from conftest import BIN

CHAT = "/v1/chat/completions"


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def user(text):
    return {"role": "user", "content": text}


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, method=None, **headers):
        """A connection whose response has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        names = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, names)
        return connection

    def ask(self, *arguments, **headers):
        connection = self.send(*arguments, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def json(self, path, body=None, status=200, **headers):
        response = self.ask(path, body, **headers)
        assert response.status == status, response.text
        return json.loads(response.text)

    def refusal(self, path, body=None, status=400, **headers):
        return self.json(path, body, status, **headers)["error"]["message"]

    def metric(self, name):
        return float(re.search(rf"^bolt_{name} (.*)", self.ask("/metrics").text, re.MULTILINE)[1])


class Server(Client):
    """Leaving it without an error also checks that it ends cleanly."""

    def __init__(self, model, *options, folder=BIN):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name) / "log"
        with self.log.open("w") as log:
            command = [folder / "bolt-serve", "-m", model, "--port", 0, "--device", "cpu", *options]
            self.process = subprocess.Popen(list(map(str, command)), stderr=log)
        until(lambda: "listening" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        super().__init__(int(re.search(r"http://\S+:(\d+)", self.log.read_text())[1]))
        until(lambda: self.ask("/health").status == 200)

    def records(self, route=CHAT):
        lines = (json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{"))
        return [record for record in lines if record["route"] == route]

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        ended = self.process.poll() is not None
        self.process.send_signal(9 if error else 15)
        status = self.process.wait(120)
        said = [line for line in self.log.read_text().splitlines() if not line.startswith("{")]
        self.folder.cleanup()
        assert error or ended or status == 0, "\n".join(said)
