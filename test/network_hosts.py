"""Hosts that are network namespaces on one bridge, inside namespaces of their own that end with the test."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

MPIRUN = os.environ.get("MPIRUN", "mpirun")
HOSTS = ["alder", "birch", "cedar"]
SUBNET = "10.9.0"

# Process 1 of the outer namespaces. When its input closes it ends, and takes every process with it.
SETUP = f"""
mount -t tmpfs none /run
echo '127.0.0.1 localhost' > /run/hosts
mount --bind /run/hosts /etc/hosts
ip link add switch type bridge
ip link set switch up
number=0
for host in {" ".join(HOSTS)}; do
  number=$((number + 1))
  echo "{SUBNET}.$number $host" >> /run/hosts
  mkdir /run/$host
  ip netns add $host
  ip link add $host type veth peer name eth0 netns $host
  ip link set $host master switch up
  ip -n $host address add {SUBNET}.$number/24 dev eth0
  ip -n $host link set eth0 up
  ip -n $host link set lo up
done
echo ready
read -r end
"""

# Stands in for ssh.
AGENT = """#!/bin/sh
host=$1
shift
export TMPDIR=/run/$host
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


class NoNamespacesError(Exception):
    pass


class Network:
    def __init__(self, folder: Path) -> None:
        self.agent = folder / "agent"
        self.agent.write_text(AGENT)
        self.agent.chmod(0o755)
        self.as_user = os.geteuid() != 0
        kinds = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        kinds += ["--user", "--map-root-user"] if self.as_user else []
        command, pipe = ["unshare", *kinds, "sh", "-ec", SETUP], subprocess.PIPE
        try:
            self.outer = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        except FileNotFoundError as error:
            raise NoNamespacesError(error) from error
        assert self.outer.stdout
        if self.outer.stdout.readline() != "ready\n":
            raise NoNamespacesError(self.outer.communicate()[1].strip())

    def close(self) -> None:
        self.outer.communicate(timeout=60)

    def inside(self, *command: str | Path) -> list[str | Path]:
        spaces = Path(f"/proc/{self.outer.pid}/ns")
        user = [f"--user={spaces}/user", "--preserve-credentials"] if self.as_user else []
        kinds = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        return ["nsenter", *user, *kinds, *command]

    def mpirun(
        self,
        folder: Path,
        command: Sequence[str],
        ranks_by_host: Sequence[int] = (1, 1, 1),
        in_turns: bool = False,
    ) -> list[str | Path]:
        """On the first host. With `in_turns`, consecutive ranks are on different hosts."""
        words = ["env", f"-C{folder}", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,sm,tcp", MPIRUN]
        words += ["--prtemca", "plm_ssh_agent", str(self.agent), "--prtemca", "plm_ssh_no_tree_spawn", "1"]
        words += [
            "--host",
            ",".join(f"{host}:{ranks}" for host, ranks in zip(HOSTS, ranks_by_host, strict=False)),
        ]
        words += ["--map-by", "node" if in_turns else "slot", "--bind-to", "none"]
        words += ["-np", str(sum(ranks_by_host)), *command]
        return self.inside(self.agent, HOSTS[0], "exec", shlex.join(words))

    def sent_bytes(self) -> list[int]:
        """Each host's count so far, from its interface. It includes the headers of packets."""
        show = [
            self.inside("ip", "-n", host, "-json", "-statistics", "link", "show", "eth0") for host in HOSTS
        ]
        return [json.loads(subprocess.check_output(words))[0]["stats64"]["tx"]["bytes"] for words in show]

    def throttle(self, bits_per_second: int) -> None:
        for host in HOSTS:
            bucket = ["tbf", "rate", str(bits_per_second), "burst", "256kb", "latency", "2s"]
            subprocess.run(
                self.inside("tc", "-n", host, "qdisc", "add", "dev", "eth0", "root", *bucket), check=True
            )

    def cut_off(self, host: str) -> None:
        """Its packets vanish, and neither side sees a link go down."""
        subprocess.run(self.inside("ip", "link", "set", host, "nomaster"), check=True)

    def give_up_connections_soon(self, host: str) -> None:
        """By default TCP tries for a quarter of an hour."""
        setting = "echo 1 > /proc/sys/net/ipv4/tcp_retries2"
        subprocess.run(self.inside(self.agent, host, setting), check=True)
