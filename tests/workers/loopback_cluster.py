"""A real Ray cluster of two nodes that never leaves the loopback interface.

Left alone, Ray finds its address by opening a socket towards a public one, and its head asks the clouds'
metadata services where it runs and reports home, even with usage statistics off. All that is prevented here.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

# Ray reads these as it is imported. The first makes every node's address 127.0.0.1.
CONFINED = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled"}
NODES = ("head", "second")


@dataclass
class LoopbackCluster:
    address: str
    folder: Path
    """Each node has a folder in it, as its LATENTCERT_HOME."""
    keeper: subprocess.Popen
    started: set

    def processes(self):
        import psutil

        self.started.update(psutil.Process(self.keeper.pid).children(recursive=True))
        return [process for process in self.started if process.is_running()]

    def second_node(self, order):
        """`kill` it, or `start` it unless it runs."""
        self.processes()  # Its workers may be about to lose their parent.
        print(order, file=self.keeper.stdin, flush=True)
        self.keeper.stdout.readline()


@contextmanager
def loopback_cluster():
    """The head has one CPU. The second node has one too, and declares a GPU, which no test computes on."""
    import psutil

    # A socket's path has a short limit, which pytest's folders exceed.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = os.environ | CONFINED | {"HOME": folder, "RAY_TMPDIR": folder, "OMP_NUM_THREADS": "64"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__, folder], env=environment, cwd=folder, **pipes) as keeper:
            cluster = LoopbackCluster(json.loads(keeper.stdout.readline()), Path(folder), keeper, set())
            try:
                yield cluster
            finally:
                for process in cluster.processes():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                keeper.kill()


def _keep(folder):
    """Run the nodes until standard input closes. Each line on it is an order for the second."""
    import ray.cluster_utils

    assert ray.util.get_node_ip_address() == "127.0.0.1"
    cluster = ray.cluster_utils.Cluster(enable_token_auth=False)

    def add(name, **settings):
        os.environ["LATENTCERT_HOME"] = str(Path(folder, name))
        # With no TPU, Ray has no reason to ask a metadata service about one.
        return cluster.add_node(
            node_ip_address="127.0.0.1", resources={"TPU": 0}, dashboard_agent_listen_port=0, **settings
        )

    quick = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 300,
        "enable_worker_prestart": False,
        "worker_niceness": 0,
    }
    # The API server is what reports home, and it starts even without the dashboard.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        add(NODES[0], include_dashboard=False, include_log_monitor=False, no_monitor=True, _system_config=quick)
    print(json.dumps(cluster.address), flush=True)
    for order in sys.stdin:
        if order.strip() == "kill":
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        elif not cluster.worker_nodes:
            add(NODES[1], num_gpus=1)
        print(flush=True)


if __name__ == "__main__":
    _keep(sys.argv[1])
