"""The quickstart on a Ray cluster of two nodes on this machine, with a rollout worker killed midway.

python experiments/two_nodes.py runs/two_nodes [key=value ...]
"""

import json
import logging
import sys

import psutil
from ray.cluster_utils import Cluster

import marl_llm
from marl_llm.cluster.session import keeping_to_this_machine


def kill_a_worker():
    ours = psutil.Process().children(recursive=True)
    next(process for process in ours if process.name().startswith("ray::RolloutWor")).kill()


def main(out, *overrides):
    logging.basicConfig(format="%(message)s")
    config = marl_llm.load_config("quickstart", overrides)

    def on_step(step, metrics):
        print(
            f"step {step}: {metrics['time/step']:.1f} s",
            metrics.get("eval/success_rate", ""),
            file=sys.stderr,
        )
        if step == config.train.steps // 2:
            kill_a_worker()

    with keeping_to_this_machine():
        node = {"num_cpus": 1, "object_store_memory": 2**28}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            placement = {"ray": {"address": cluster.address, "rollout_workers": 2}}
            run = marl_llm.train(config, placement, out=out, on_step=on_step)
        finally:
            cluster.shutdown()
    for name, base in ("untrained", True), ("trained", False):
        result = marl_llm.evaluate(run, {"eval.episodes": 200}, base=base)
        print(name, json.dumps({key: result[key] for key in ("success_rate", "ci95")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
