"""A real Redis Cluster on the loopback."""

import subprocess
import tempfile
from pathlib import Path

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from cli.serve.private_redis import find_server
from tests.support.cluster import eventually, free_port

HOST = "127.0.0.1"


class Node:
    def __init__(self, folder, options):
        self.port = free_port()
        self.bus_port = free_port()
        folder.mkdir()
        flags = {"bind": HOST, "port": self.port, "cluster-port": self.bus_port, "dir": folder, "logfile": "log"}
        flags |= {"cluster-enabled": "yes", "cluster-node-timeout": 5000, "repl-diskless-sync-delay": 0, "save": ""}
        words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
        self.process = subprocess.Popen([find_server(), *words, *options])
        self.client = redis.Redis(HOST, self.port, decode_responses=True)
        self.id = eventually(self._answers)

    def _answers(self):
        try:
            return self.cluster("MYID")
        except redis.ConnectionError:
            return None

    def cluster(self, *command):
        return self.client.execute_command("CLUSTER", *command)

    def kill(self):
        self.process.kill()
        self.process.wait()


class RedisCluster:
    """Three masters that share the slots evenly, each with a replica if asked."""

    def __init__(self, *options, replicas=True):
        self._folder = tempfile.TemporaryDirectory(prefix="redis-cluster-", ignore_cleanup_errors=True)
        self.nodes = [Node(Path(self._folder.name, str(number)), options) for number in range(6 if replicas else 3)]
        self.masters = self.nodes[:3]
        self.replicas = self.nodes[3:]
        self.url = "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in self.masters)
        for number, master in enumerate(self.masters):
            first, end = (round(share * REDIS_CLUSTER_HASH_SLOTS / 3) for share in (number, number + 1))
            master.cluster("ADDSLOTSRANGE", first, end - 1)
            master.cluster("SET-CONFIG-EPOCH", number + 1)
        for node in self.nodes:
            for other in self.nodes[: self.nodes.index(node)]:
                node.cluster("MEET", HOST, other.port, other.bus_port)
        eventually(lambda: all("cluster_state:ok" in node.cluster("INFO") for node in self.nodes))
        for master, replica in zip(self.masters, self.replicas, strict=False):
            replica.cluster("REPLICATE", master.id)
        for replica in self.replicas:
            eventually(lambda replica=replica: replica.client.info()["master_link_status"] == "up")
        eventually(lambda: all(node.cluster("NODES").count(" slave ") >= len(self.replicas) - 1 for node in self.nodes))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        self._folder.cleanup()

    def live_nodes(self):
        return [node for node in self.nodes if node.process.poll() is None]

    def master_of(self, tag):
        slot = key_slot(tag.encode())
        ranges = self.live_nodes()[0].cluster("SLOTS")
        port = next(master[1] for first, last, master, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def migrate(self, tag, target, between_keys=lambda: None):
        """Move a slot key by key, as `redis-cli --cluster reshard` does."""
        slot = key_slot(tag.encode())
        source = self.master_of(tag)
        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.cluster("GETKEYSINSLOT", slot, 1):
            source.client.execute_command("MIGRATE", HOST, target.port, keys[0], 0, 5000)
            between_keys()
        for node in target, source:
            node.cluster("SETSLOT", slot, "NODE", target.id)
