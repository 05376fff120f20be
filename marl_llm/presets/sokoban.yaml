# A tool agent and a planner on 5x5 Sokoban with one box, one push from its goal.
# measured: results.md#small-tasks
base: plan_path_tool
env:
  id: sokoban
  args: {size: 5, boxes: 1, pulls: 1, max_turns: 1, examples: true}
