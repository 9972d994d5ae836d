"""Starts a real S3 server implementation on loopback. It ends with the process that started it."""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

import psutil

from trainconform.errors import UsageError, did_you_mean
from trainconform.harness import network, processes
from trainconform.stores.environment import ACCESS_KEY, SECRET_KEY

KINDS = ("s3", "seaweedfs")
LOOPBACK = "127.0.0.1"
_MODULES = {"s3": ("botocore", "moto", "flask", "flask_cors"), "seaweedfs": ("botocore",)}


@dataclass(frozen=True)
class Server:
    description: str
    port: int
    process: subprocess.Popen[bytes] | None = None

    def is_listening(self) -> bool:
        if self.process and (status := self.process.poll()) is not None:
            raise UsageError(f"{self.description} {processes.describe_exit(status)}")
        with suppress(OSError), socket.create_connection((LOOPBACK, self.port)):
            return True
        return False


def require_store(kind: str) -> None:
    """Raise `UsageError` unless that store can run here. It imports and starts nothing."""
    if kind not in KINDS:
        raise UsageError(
            f"there is no store {kind!r}; choose {' or '.join(KINDS)}.{did_you_mean(kind, KINDS)}"
        )
    if sys.platform != "linux":
        raise UsageError("--store works only on Linux; on Windows, use WSL")
    if missing := [name for name in _MODULES[kind] if util.find_spec(name) is None]:
        raise UsageError(f'--store {kind} needs {missing[0]}; install the extra with: pip install ".[s3]"')
    if kind == "seaweedfs" and not shutil.which("weed"):
        raise UsageError(
            "--store seaweedfs needs `weed` on PATH; conda-forge has it, in the package seaweedfs"
        )


def start_server(kind: str, folder: Path) -> Server:
    """Call it on the main thread, before any other starts."""
    return _start_moto() if kind == "s3" else _start_seaweedfs(folder)


def end_servers() -> None:
    """SeaweedFS binds sockets in /tmp, whatever it is told, and does not remove them."""
    sockets = set()
    for process in processes.living_descendants():
        with suppress(psutil.Error):
            sockets |= {Path(str(each.laddr)) for each in process.net_connections("unix")}
    processes.end_descendants()
    for path in sockets:
        if path.name.startswith("seaweedfs-") and path.is_socket():
            path.unlink()


def _start_moto() -> Server:
    """In a thread, and with S3 alone: moto's whole server can also start containers."""
    for name in [name for name in os.environ if name.startswith(("MOTO_", "INITIAL_NO_AUTH"))]:
        del os.environ[name]
    from moto.moto_server import werkzeug_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = werkzeug_app.create_backend_app("s3")
    server = make_server(
        LOOPBACK, 0, application, threaded=True, request_handler=werkzeug_app.MotoRequestHandler
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return Server(f"moto {metadata.version('moto')}", server.port)


def _start_seaweedfs(folder: Path) -> Server:
    keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {
        "name": "job",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "data").mkdir()
    names = [f"{part}.port{api}" for part in ("s3", "master", "volume", "filer") for api in ("", ".grpc")]
    ports = dict(zip(names, network.free_ports(len(names)), strict=True))
    command = [
        *(
            "weed",
            "server",
            "-dir=data",
            f"-ip={LOOPBACK}",
            f"-ip.bind={LOOPBACK}",
            "-master.telemetry=false",
        ),
        *("-s3", f"-s3.ip.bind={LOOPBACK}", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=200", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    # The user's own settings, in WEED_* or ~/.seaweedfs, could name a real database.
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    printed = subprocess.run(["weed", "version"], env=environment, capture_output=True, text=True).stdout
    version = re.search(r"\b\d+\.\d+\b", printed)
    process = subprocess.Popen(command, cwd=folder, env=environment, preexec_fn=processes.die_with_parent)
    return Server(f"SeaweedFS {version[0] if version else ''}".strip(), ports["s3.port"], process)
