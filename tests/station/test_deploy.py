"""The files in deploy/, with the real systemd and nginx."""

import json
import os
import socket
import subprocess

import pytest

from benchmarks.line import Server
from tests.station.support import soon
from tests.support.helpers import BIN, ROOT, run

pytestmark = pytest.mark.deploy
NAME = "line2.example.com"


@pytest.mark.parametrize(
    ("unit", "command"),
    [
        ("coach-serve@steel-parts.service", "serve steel-parts"),
        ("coach-worker@gpu.service", "worker --queue gpu"),
        ("coach-ui.service", "ui"),
    ],
)
def test_systemd_accepts_each_unit(tmp_path, unit, command):
    (tmp_path / "coach").symlink_to(BIN.parent)
    places = {"HOME": tmp_path, "XDG_RUNTIME_DIR": tmp_path, "SYSTEMD_UNIT_PATH": f"{ROOT}/deploy:"}
    verify = "systemd-analyze", "verify", "--user", "--man=no", unit
    done = run(*verify, **places)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    parsed = run(*verify, SYSTEMD_LOG_LEVEL="debug", **places).stdout
    assert f"Command Line: {tmp_path}/coach/bin/coach {command}\n" in parsed
    assert command.startswith("serve") or "OOMPolicy: continue" in parsed


@pytest.mark.parametrize("token", ["", "secret"])
@pytest.mark.parametrize("passes_host", [True, False])
def test_a_browser_works_through_nginx(plates, tmp_path, token, passes_host):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    public = f"{NAME}:{port}"
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    curve = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"
    files = "-keyout", key, "-out", certificate
    run("openssl", "req", "-x509", *curve, "-nodes", "-subj", f"/CN={NAME}", *files)
    (image := tmp_path / "part.png").write_bytes(plates.faulty() + bytes(2_000_000))

    def post(path, origin):
        tls = "--cacert", certificate, "--resolve", f"{public}:127.0.0.1", "--noproxy", "*"
        headers = "-H", f"Origin: https://{origin}", "-u", f"ann:{token}"
        url = f"https://{public}{path}"
        answer = run("curl", "-s", *tls, *headers, "--data-binary", f"@{image}", url).stdout
        return answer and json.loads(answer)

    with Server(
        tmp_path / "log", plates.model, "--allow-host", public, COACH_TOKEN=token
    ) as server:
        site = (ROOT / "deploy/nginx.conf").read_text().replace("/etc/ssl/coach", str(tmp_path))
        site = site.replace(" 443 ", f" 127.0.0.1:{port} ").replace(":8000", f":{server.port}")
        site = site if passes_host else site.replace("proxy_set_header Host $host;", "")
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
        (config := tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
            f"http {{ access_log off; {folders}\n{site} }}"
        )
        with subprocess.Popen(["nginx", "-e", os.devnull, "-c", config]) as nginx:
            try:
                answer = soon(lambda: post("/inspect?by_hand=true", public))
                marked = post(f"/marks?verdict=ok&image_sha256={answer['image_sha256']}", public)
                refusals = [post("/inspect", other) for other in ("evil.example", f"{NAME}:1")]
            finally:
                nginx.terminate()
    assert (answer["verdict"], marked) == ("nok", {"ok": True})
    assert all("Pages of other sites" in refusal["reason"] for refusal in refusals)
