# Flow-GRPO with only the planner trained, as in train/config.yaml of AgentFlow at b940064.
# "The papers' presets" in docs/algorithms.md lists what differs. It needs a large GPU, and has not been run.
# The team here is a chain without tools. Give problems with env.args.problems=FILE.
# The rate is ten times the 1e-6 published for the whole model: see "Learning rates" in docs/algorithms.md.
model: {name: Qwen/Qwen2.5-7B-Instruct}
env:
  id: workflow
  args:
    roles:
      planner: Break the problem into steps.
      executor: Carry out the planner's steps.
      generator: Put the final answer in \boxed{}.
policies: {planner: planner, executor: frozen, generator: frozen}
algorithm: {name: flow_grpo, group_size: 8, clip_low: 0.2, clip_high: 0.3, kl: 0.001, minibatches: 4}
sampling: {temperature: 0.7, max_new_tokens: 2048}
train: {steps: 200, episodes_per_step: 32, lr: 1.0e-5}
