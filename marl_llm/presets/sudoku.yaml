# A tool agent and a planner on 4x4 Sudoku with three blanks.
# measured: results.md#small-tasks
base: plan_path_tool
env:
  id: sudoku
  args: {size: 4, blanks: 3, max_turns: 1, examples: true}
roles.tool.max_new_tokens: 26
roles.planner.max_new_tokens: 24
