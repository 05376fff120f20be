# A reasoner and a tool user on generated one-step word problems.
# measured: results.md#small-tasks
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {id: math, args: {max_turns: 1}}
policies: per_role
algorithm: {name: at_grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 24}
train: {steps: 40, episodes_per_step: 8, lr: 5.0e-4}
eval: {every: 20, episodes: 100}
