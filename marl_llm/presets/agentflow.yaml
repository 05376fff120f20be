# A planner learns to direct three untrained roles that call tools.
# Those are the base model, which follows worked examples.
# measured: results.md#teams-with-tools
env:
  id: agentflow
  args: {examples: true, max_rounds: 2}
policies: {planner: planner, executor: frozen, verifier: frozen, generator: frozen}
roles:
  planner: {max_new_tokens: 16, stop: "\n"}
  executor: {max_new_tokens: 20, temperature: 0}
  verifier: {max_new_tokens: 2, temperature: 0}
  generator: {max_new_tokens: 12, temperature: 0}
algorithm: {name: flow_grpo, group_size: 4, clip_high: 0.3}
sampling: {max_new_tokens: 16}
train: {steps: 14, episodes_per_step: 6, lr: 5.0e-4}
eval: {every: 7, episodes: 50}
