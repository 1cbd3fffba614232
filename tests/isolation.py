"""Tests that start Ray run in a network namespace with loopback alone, where the system allows one."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil

_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1


def is_isolated():
    return psutil.LINUX and not any(n != "lo" and s.isup for n, s in psutil.net_if_stats().items())


def restart_isolated():
    """Replace this process with the same command in a new namespace. Returns if that is not allowed."""
    for options in (["--net"], ["--net", "--map-root-user"]):
        command = ["unshare", *options]
        if shutil.which("unshare") and not subprocess.run([*command, "true"], capture_output=True).returncode:
            os.execvp("unshare", [*command, sys.executable, *sys.orig_argv[1:]])


def prepare(home):
    if is_isolated() and not psutil.net_if_stats()["lo"].isup:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # Without this file, Ray's head asks cloud metadata addresses where it is.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ |= {
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0",
    }


def add_second_loopback_address():
    """With 127.0.0.1 alone, glibc tells a program that passes AI_ADDRCONFIG that there is no IPv4."""
    request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.3"))
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFADDR, request)


def refused_packets():
    """How often something in this namespace has tried to reach an address outside it."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])
