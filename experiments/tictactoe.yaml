# PettingZoo's own game behind a text wrapper. Success is a game finished without an illegal move.
env: {id: "experiments/tictactoe.py:TicTacToe"}
policies: shared
algorithm: {lookahead: none}  # an illegal move costs at once
sampling: {max_new_tokens: 3}
train: {steps: 20, episodes_per_step: 4}
eval: {every: 0, episodes: 75}
