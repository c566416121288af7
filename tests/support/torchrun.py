"""Run a command under the real torchrun, on loopback."""

import os
import socket
import subprocess
import sys

LOOPBACK = "127.0.0.1"


def run_with_torchrun(*arguments, ranks=2, module="aac_datasets"):
    """Run `python -m module *arguments` on `ranks` processes, and return the completed process."""
    with socket.create_server((LOOPBACK, 0)) as server:
        port = server.getsockname()[1]
    options = f"--nproc-per-node {ranks} --master-addr {LOOPBACK} --master-port {port}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env=environment,
    )
