# The AT-GRPO paper's ablation on 10x10 Plan-Path with Qwen3-1.7B, and MARFT beside it. Each run needs a
# large GPU. It has not been run at this scale; see the preset's note on the learning rate.
#   marl-llm sweep experiments/ablation_paper.yaml --out runs/paper --jobs 8
base: at_grpo_paper
seeds: [0, 1, 2]
baseline: team_grpo
test: {eval.episodes: 500}
variants:
  single_untrained: {env.args.solo: planner, roles.tool: null, train.steps: 0}
  single_grpo: {env.args.solo: planner, roles.tool: null, algorithm.name: grpo}
  team_untrained: {train.steps: 0}
  team_grpo: {algorithm.name: grpo, policies: shared}
  at_grpo_shared: {policies: shared}
  at_grpo_per_role: {policies: per_role}
  # Only for the next variant, whose planner is single_grpo's.
  tool_alone: {env.args.solo: tool, roles.planner: null, algorithm.name: grpo}
  alone_then_combined:
    train.steps: 0
    roles.tool.start_from: variant:tool_alone
    roles.planner.start_from: variant:single_grpo
  roles_swapped:
    train.steps: 0
    roles.tool.start_from: variant:at_grpo_per_role/planner
    roles.planner.start_from: variant:at_grpo_per_role/tool
  # per_step gives MARFT the local rewards that the other methods get. Summed over a reply of up to 2,048
  # tokens, its ratio would leave the clip range at once, so it is divided by their number.
  marft: {algorithm.name: marft, algorithm.credit: per_step, algorithm.ratio: sequence_mean}
