"""`fusewright serve`, as a user runs it."""

import json
import signal
import socket
import subprocess
import sys

import pytest
import transformers
from server.harness import CHAT, HELLO, LOOPBACK, command, reply_on, wait_until
from typer.testing import CliRunner

from fusewright.cli.main import app
from fusewright.server import listening


def _is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) != 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_and_nothing_is_logged(chat_archive, monkeypatch, number):
    monkeypatch.setenv("FUSEWRIGHT_API_KEY", "key")
    fields = {"model": "tiny.fw", "messages": HELLO, "max_tokens": 1000, "logit_bias": {"0": -100}}
    body = json.dumps(fields).encode()
    with command(chat_archive, api_key="key") as (process, site):
        assert site.call("/v1/models").status == 401
        stream = site.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
        with site.begin(CHAT, body[:-1], "Authorization: Bearer key", "Expect: 100-continue", length=len(body)) as late:
            assert late.recv(4096).startswith(b"HTTP/1.1 100")  # so the server has it in hand
            process.send_signal(number)
            wait_until(lambda: _is_refused(site.port))
            late.sendall(body[-1:])
            assert reply_on(late).json["usage"]["completion_tokens"] == 1000
        assert list(stream)[-1].usage.completion_tokens == 1000
        assert process.communicate() == ("", f"Loading {chat_archive}\n")
        assert process.returncode == 0


def test_a_second_ctrl_c_does_not_wait(chat_archive):
    with command(chat_archive) as (process, site), site.begin(CHAT, b"", length=9):
        site.wait_for_places(1)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: _is_refused(site.port))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode == 130


def _failure(*arguments):
    result = CliRunner().invoke(app, ["serve", *map(str, arguments)])
    assert result.exit_code == 1 and "Traceback" not in result.output
    return result.output


def test_another_address_without_a_key_is_refused_before_anything_is_bound(monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_API_KEY", raising=False)
    monkeypatch.setattr(listening, "listener_at", lambda *_: pytest.fail("it would have listened"))
    assert "needs --api-key" in _failure("missing.fw", "--host", "0.0.0.0")
    assert "not empty" in _failure("missing.fw", "--host", "0.0.0.0", "--api-key", "")


def test_what_cannot_be_served_is_refused_before_a_compile(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as taken:
        assert "in use" in _failure("missing.fw", "--port", taken.getsockname()[1])
    assert "missing.fw" in _failure("missing.fw", "--port", 0)
    transformers.BertConfig(architectures=["BertForTokenClassification"]).save_pretrained(tmp_path)
    assert "no route for token-classification" in _failure(tmp_path, "--port", 0)


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['uvicorn'] = None; from fusewright.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "serve", "missing.fw"], capture_output=True, text=True)
    assert done.returncode == 1 and "[serve]" in done.stderr
