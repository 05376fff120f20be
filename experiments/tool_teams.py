"""A preset with tools on test problems: untrained, after its warm start, and after RL.

python experiments/tool_teams.py retool runs/retool EPISODES [key=value ...]
"""

import json
import sys

import marl_llm


def main(preset, out, episodes, *overrides):
    config = marl_llm.load_config(preset, ["eval.every=0", f"eval.episodes={episodes}", *overrides])
    stages = {"untrained": 0, "warm start": config.supervised.steps, "RL": config.train.steps}
    for stage, steps in stages.items():
        if steps or stage == "untrained":
            result = marl_llm.evaluate(marl_llm.train(config, {"train.steps": steps}, out=out, resume=True))
            print(stage, json.dumps({key: result.get(key) for key in ("success_rate", "ci95", "tool_calls")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
