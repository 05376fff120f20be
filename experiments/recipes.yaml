# The recipes against plain AT-GRPO, on mazes three moves deep that pay only for reaching the goal. Every run ends
# when it has sampled or imitated 8,000 tokens. No variant is tuned.
#   marl-llm sweep experiments/recipes.yaml --out runs/recipes --jobs 2
base: quickstart
seeds: [0, 1, 2]
baseline: plain
set:
  algorithm.name: at_grpo
  env.args: {size: 5, distance: 3, max_turns: 3, outcome_only: true}
  train: {steps: 100, max_tokens: 8000, checkpoint_every: 0}
  eval.every: 0
test: {eval.episodes: 100}
variants:
  plain: {}
  uft: {recipes.uft.steps: 24}
  uft_without_imitation: {recipes.uft: {steps: 24, weight: 0}}
  relift: {recipes.relift: true}
  l2t: {recipes.l2t: true}
  # The next three need easier problems. This one has them too, in equal shares.
  mixed_levels:
    env.levels: &levels
      near: {distance: 1, max_turns: 1}
      middle: {distance: 2, max_turns: 2}
      far: {distance: 3}
  sec: {env.levels: *levels, recipes.sec: true}
  dots: {env.levels: *levels, recipes.dots: true}
  progsearch: {env.levels: *levels, recipes.progsearch: {every: 8, problems: 16}}
  # Its budget comes on top of its teacher's.
  chain_of_agents:
    env.id: chain_of_agents
    env.args: {team: plan_path, args: {size: 5, distance: 3, max_turns: 3}}
    roles: {}
    algorithm.name: grpo
    sampling: {temperature: 0.8, max_new_tokens: 60}
    supervised: {source: "variant:relift", steps: 20, batch: 4, lr: 2.0e-3}
    recipes.chain_of_agents: true
  # A mask picks among the model's own weights, and needs a run that learned. Each of these runs stores 3 GB.
  relift_full: &full
    policies: shared
    train: {full: true, lr: 1.0e-5}
    recipes.relift: true
    recipes.sparse.tolerance: 1.0e-5
  sparse:
    <<: *full
    recipes.sparse.mask: variant:relift_full
