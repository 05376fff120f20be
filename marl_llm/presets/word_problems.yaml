# A solver and a reviser with a calculator learn word problems from final answers alone.
# Without env.args.problems={train: FILE, test: FILE} the problems are generated.
# measured: results.md#word-problems
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
env: {id: word_problems}
roles:
  solver: {stop: ["=", "\n"]}
  reviser: {stop: ["=", "\n"]}
algorithm: {name: at_grpo, group_size: 12, branch: random, divide_by_mean: true}
sampling: {temperature: 1.0, max_new_tokens: 16}
train: {steps: 60, episodes_per_step: 16, lr: 5.0e-4, schedule: linear, checkpoint_every: 4}
eval: {every: 60, episodes: 200}
