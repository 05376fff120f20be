# A scout, a tracker and a driver on 8x8 mazes. Each sees one thing, so none can do well alone.
# Training has only long routes, on which the tracker's message matters more often.
# measured: results.md#a-task-that-needs-a-team
env:
  id: plan_path
  args: {team: split, size: 8}
  levels: {long: {distance: [8, 16], wall_density: 0.28}}
algorithm: {group_size: 8, entropy_bonus: 0.15, minibatches: 4}
sampling: {max_new_tokens: 16}
train: {steps: 40, episodes_per_step: 12, lr: 4.0e-4, schedule: linear, warmup_steps: 5}
eval: {every: 10, episodes: 100}
