"""Several hosts on one machine: network namespaces on a bridge, with no way out. Needs root.

    with Network(2, rate="1gbit") as network:
        network.start_sshd()
        run_command(network[0].command("gradwire", "run", "--hosts", "host0:1,host1:1", "train.py"))

Each host has its own name (`host0`), address on `eth0`, and private `/run`. They share all other files.
A test is skipped when this machine lacks what a network or its sshd needs.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import delay_line
from tests.support.requirements import SYSTEM_PATH, missing, require_program


def unavailable():
    """Why this machine cannot make such hosts, or None."""
    for program in ("ip", "tc", "ss", "unshare", "nsenter"):
        if not shutil.which(program, path=SYSTEM_PATH):
            return f"needs the program {program}, from iproute2 or util-linux"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        return "needs the right to create namespaces: run as root"
    return None


class Host:
    def __init__(self, name, address):
        self.name, self.address = name, address
        # The namespaces last as long as this process, which ends when we do.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            raise RuntimeError(unavailable())
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        self._daemons = []
        self.shell(f"hostname {name}; mount -t tmpfs -o mode=755 tmpfs /run; ip link set lo up")

    def command(self, *words, cwd=None):
        """A command line that runs `words` on this host."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={cwd or os.getcwd()}", *map(str, words)]

    def shell(self, script):
        done = subprocess.run(
            self.command("sh", "-ec", script),
            capture_output=True,
            text=True,
            env={**os.environ, "PATH": SYSTEM_PATH},
        )
        assert done.returncode == 0, f"on {self.name}, {script!r} failed: {done.stderr}"
        return done.stdout

    def start(self, *words, log, env=None):
        """Run a daemon until the network closes."""
        with open(log, "ab") as output:
            daemon = subprocess.Popen(
                self.command(*words),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "PATH": SYSTEM_PATH, **(env or {})},
            )
        self._daemons.append(daemon)
        return daemon

    def wait_for_port(self, port, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while not self.shell(f"ss -Hltn sport = :{port}"):
            assert time.monotonic() < deadline, f"nothing listens on {self.name}:{port}"
            time.sleep(0.05)

    def pids(self):
        """Every live process on this host. Only we can have started them."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") == self._namespace and int(entry.name) != self.pid:
                    found.append(int(entry.name))
        return found

    def close(self):
        for _ in range(100):
            if not (pids := self.pids()):
                break
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for daemon in self._daemons:
            daemon.wait()
        self._holder.kill()
        self._holder.communicate()


class Network:
    """`rate` limits what each host sends, in tc's units. A network of one host has loopback only.

    Two hosts may instead be joined by a cable that takes `delay_s` each way.
    """

    def __init__(self, count, *, rate=None, delay_s=None):
        if reason := unavailable():
            missing(reason)
        self.hosts = []
        self._resources = contextlib.ExitStack()
        try:
            self.folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="gradwire-")))
            for index in range(count):
                self.hosts.append(
                    self._add(f"host{index}", f"10.77.0.{index + 1}" if count > 1 else "127.0.0.1")
                )
            self.hosts_file = self.folder / "hosts"
            self.hosts_file.write_text(
                "127.0.0.1 localhost\n" + "".join(f"{h.address} {h.name}\n" for h in self)
            )
            for host in self:
                host.shell(f"mount --bind {self.hosts_file} /etc/hosts")
            if count > 1:
                self._wire(rate, delay_s)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __getitem__(self, index):
        return self.hosts[index]

    def close(self):
        self._resources.close()

    def start_sshd(self):
        """After this, a plain `ssh host1` works from every host."""
        sshd = require_program("sshd", "install openssh-server")
        for client in ("ssh", "ssh-keygen"):
            require_program(client, "install openssh-client")
        keys = self.folder
        for name in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
        (keys / "known_hosts").write_text("* " + (keys / "host_key.pub").read_text())
        (keys / "ssh_config").write_text(
            f"IdentityFile {keys}/user_key\nUserKnownHostsFile {keys}/known_hosts\n"
            "KexAlgorithms curve25519-sha256\n"
        )
        # A home of its own spares each login the user's shell start-up files.
        (keys / "sshd_config").write_text(
            f"HostKey {keys}/host_key\nAuthorizedKeysFile {keys}/user_key.pub\nStrictModes no\nPidFile none\n"
            f"UsePAM no\nPasswordAuthentication no\nSetEnv HOME={keys}\n"
        )
        for host in self:
            host.shell(f"mkdir -p /run/sshd; mount --bind {keys}/ssh_config /etc/ssh/ssh_config")
            host.start(sshd, "-D", "-e", "-f", keys / "sshd_config", log=keys / "sshd.log")
        for host in self:
            host.wait_for_port(22)

    @contextlib.contextmanager
    def unplugged(self, host):
        """Packets to and from the host vanish, and neither end is told."""
        self._switch.shell(f"ip link set {host.name} nomaster")
        try:
            yield
        finally:
            self._switch.shell(f"ip link set {host.name} master bridge0")
            for other in self:  # each has meanwhile marked its neighbour as unreachable
                other.shell("ip neighbour flush all")

    def _add(self, name, address):
        host = Host(name, address)
        self._resources.callback(host.close)
        return host

    def _wire(self, rate, delay_s):
        self._switch = self._add("switch", None)
        self._switch.shell("ip link add bridge0 type bridge; ip link set bridge0 up")
        if delay_s is not None:
            self._switch.start(sys.executable, delay_line.__file__, delay_s, log=self.folder / "delay.log")
            self._switch.shell("timeout 30 sh -c 'until ip link show end1; do sleep 0.05; done'")
        for number, host in enumerate(self):
            if delay_s is None:
                self._switch.shell(
                    f"ip link add {host.name} type veth peer name eth0 netns {host.pid};"
                    f"ip link set {host.name} master bridge0 up"
                )
            else:
                self._switch.shell(f"ip link set end{number} netns {host.pid} name eth0 mtu {delay_line.MTU}")
            host.shell(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
            if rate is not None:
                host.shell(f"tc qdisc add dev eth0 root tbf rate {rate} burst 512kb latency 50ms")
