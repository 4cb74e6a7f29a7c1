"""Run the `tokpack` command with Ray on loopback: ray_driver.py NODES ARGUMENT...

With 0 nodes, the command starts its own local cluster.
"""

import os
import sys

# Ray then binds to loopback, and does not look for this machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ADDRESS"] = "local"
# Otherwise Ray writes a token into the home folder.
os.environ["RAY_AUTH_TOKEN"] = "dummy"

from ray._private.node import Node
from ray.cluster_utils import Cluster

from tokpack.cli import main

# Even with usage reports off, the dashboard process asks the cloud metadata addresses where it
# runs, and reports that reports are off. Ray has no setting for that, and tasks do not need it.
Node.start_api_server = lambda *_, **__: None
# Each of these would be one more Python.
UNUSED = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}

if nodes := int(sys.argv.pop(1)):
    cluster = Cluster()
    for _ in range(nodes):
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", **UNUSED)
    os.environ["RAY_ADDRESS"] = cluster.address
main()
