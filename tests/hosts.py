"""Simulated hosts for multi-node tests: network namespaces on an isolated bridge."""

import os
import shutil
import subprocess
import uuid
from contextlib import suppress

import psutil
import pytest
from launching import BIN, wait_until

# Each command also gets its own host name and /etc/hosts.
_SETUP_SCRIPT = (
    'hostname "$0" && mount --bind "$1" /etc/hosts && mount --bind /dev/null /etc/resolv.conf && shift && exec "$@"'
)


def require_programs(*programs):
    """Skip the test if a program or namespace support is missing, or fail it if TESTS_REQUIRE_ALL_TOOLS is set."""
    missing = [program for program in programs if not shutil.which(program)]
    if not missing and subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        missing = ["permission to create namespaces"]
    if missing:
        (pytest.fail if os.environ.get("TESTS_REQUIRE_ALL_TOOLS") else pytest.skip)(f"needs {', '.join(missing)}")


def _run_command(*argv, **options):
    return subprocess.run(list(map(str, argv)), check=True, capture_output=True, text=True, **options).stdout


class Host:
    def __init__(self, hosts, index):
        self.name, self.address = f"node{index}", f"10.77.0.{index + 1}"
        self.namespace = f"{hosts.prefix}-{index}"
        self.enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", _SETUP_SCRIPT, self.name]
        self.enter.append(str(hosts.names))
        self._jobs = hosts.jobs

    def start(self, *argv, command=(BIN / "rankrun",), env=(), **options):
        environment = {"GLOO_SOCKET_IFNAME": "eth0", **dict(env)}
        return self._jobs.start(*argv, command=[*self.enter, *command], env=environment, **options)

    def run(self, *argv):
        return _run_command(*self.enter, *argv)

    def drop_packets(self, rule=""):
        """Silently drop the packets that match the nftables expression `rule`; by default, all packets."""
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {interface_key} "eth0" {rule} drop; }};'
            for hook, interface_key in (("input", "iifname"), ("output", "oifname"))
        )
        _run_command(
            "ip",
            "netns",
            "exec",
            self.namespace,
            "nft",
            "-f",
            "-",
            input=f"table inet partition {{ {' '.join(chains)} }}\n",
        )

    def restore_network(self):
        _run_command("ip", "netns", "exec", self.namespace, "nft", "flush", "ruleset")

    def find_processes(self):
        processes = []
        for pid in _run_command("ip", "netns", "pids", self.namespace).split():
            with suppress(psutil.Error):
                processes.append(psutil.Process(int(pid)))
        return processes

    def kill(self):
        """Simulate a host crash. All processes are suspended first, so that none can react to another's exit."""
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in self.find_processes():
                with suppress(psutil.Error):
                    send_signal(process)

    def start_etcd(self, v2=True):
        require_programs("etcd")
        url, data_directory = f"http://{self.address}:2379", self._jobs.directory / f"etcd-{uuid.uuid4().hex}"
        flags = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--data-dir={data_directory}"]
        server = self.start(*flags, *["--enable-v2"] * v2, command=["etcd"], env={"ETCD_UNSUPPORTED_ARCH": "arm64"})
        server.wait_until(
            lambda: "serving insecure client requests" in server.stderr or "serving client traffic" in server.stderr
        )
        return f"{self.address}:2379"


class Hosts:
    """Calling the instance with `count` creates and returns that many new hosts."""

    def __init__(self, jobs):
        require_programs("ip", "nft", "unshare")
        self.jobs = jobs
        self.prefix = f"rankrun-test-{uuid.uuid4().hex[:8]}"
        self.names = jobs.directory / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self._hosts = []
        _run_command("ip", "netns", "add", self.prefix)
        _run_command("ip", "-n", self.prefix, "-batch", "-", input="link add switch type bridge\nlink set switch up\n")

    def __call__(self, count):
        for index in range(len(self._hosts), len(self._hosts) + count):
            host = Host(self, index)
            _run_command("ip", "netns", "add", host.namespace)
            self._hosts.append(host)
            veth_command = f"link add port{index} type veth peer eth0 netns {host.namespace}\n"
            _run_command(
                "ip", "-n", self.prefix, "-batch", "-", input=f"{veth_command}link set port{index} master switch up\n"
            )
            address_commands = f"addr add {host.address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
            _run_command("ip", "-n", host.namespace, "-batch", "-", input=address_commands)
        return self._hosts[-count:]

    @property
    def first(self):
        return self._hosts[0]

    def write_hosts_file(self, *lines):
        """Write the shared /etc/hosts. Before the first call, only localhost resolves."""
        entries = lines or [f"{host.address} {host.name}" for host in self._hosts]
        self.names.write_text("\n".join(["127.0.0.1 localhost", *entries, ""]))

    def close(self):
        for host in self._hosts:
            host.kill()
            wait_until(lambda host=host: all(map(_is_dead, host.find_processes())))
        for namespace in (*(host.namespace for host in self._hosts), self.prefix):
            _run_command("ip", "netns", "delete", namespace)


def _is_dead(process):
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
