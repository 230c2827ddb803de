"""Two Ray nodes on loopback, until standard input ends. Then it prints how many of them ran actors."""

import sys

if __name__ == "__main__":
    import ray
    from ray.cluster_utils import Cluster

    options = {"num_cpus": 1, "object_store_memory": 2**28, "node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}
    nodes = Cluster()
    try:
        nodes.add_node(gcs_server_port=int(sys.argv[1]), include_dashboard=False, **options)
        nodes.add_node(**options)
        print("ready", flush=True)
        sys.stdin.read()
        ray.init(nodes.address, _node_ip_address="127.0.0.1")
        print(len({actor["Address"]["NodeID"] for actor in ray._private.state.actors().values()}))
    finally:
        ray.shutdown()
        nodes.shutdown()
