# One model plays the quickstart's navigator and driver in a single reply.
# It first imitates the scripted team. To distil a trained one, add supervised.source=RUN.
env:
  id: chain_of_agents
  args:
    team: plan_path
    args: {size: 5, wall_density: 0.15, distance: [2, 4], max_turns: 4}
algorithm: {name: grpo, group_size: 4, clip_high: 0.28}
sampling: {temperature: 0.8, max_new_tokens: 80}
supervised: {steps: 20, batch: 4, lr: 2.0e-3}
train: {steps: 30, episodes_per_step: 4, lr: 3.0e-4}
eval: {every: 10, episodes: 50}
recipes:
  chain_of_agents: {min_steps: 4}
