# A coder and a tester on generated one-line functions.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {id: code, args: {max_turns: 2}}
policies: per_role
algorithm: {name: at_grpo, group_size: 4}
sampling: {temperature: 0.8, max_new_tokens: 32}
train: {steps: 30, episodes_per_step: 8, lr: 5.0e-4}
eval: {every: 15, episodes: 100}
