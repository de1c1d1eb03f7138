"""Runs a script on a new Ray cluster that listens only on 127.0.0.1, and calls nothing beyond it.

python local_ray.py HOME SCRIPT ARGUMENTS...
"""

import os
import runpy
import sys
from pathlib import Path


def keep_replicas_on_loopback():
    """Each replica opens a gRPC port on every interface, and Ray has no setting for that."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
    if replica := sys.modules.get("ray.serve._private.replica"):
        replica.add_port_to_grpc_server = tls_utils.add_port_to_grpc_server


def main():
    _, home, *sys.argv = sys.argv
    # Without this file, Ray asks clouds' metadata services where it runs, even with its usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
    # On any system, this makes Ray take 127.0.0.1 as its address.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    hook = {"worker_process_setup_hook": keep_replicas_on_loopback}
    ray.init("local", num_cpus=2, object_store_memory=100 * 2**20, include_dashboard=False, runtime_env=hook)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
