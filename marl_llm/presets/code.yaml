# A coder and a tester on generated one-line functions.
base: math
env: {id: code, args: {max_turns: 2}}
sampling: {max_new_tokens: 32}
train: {steps: 30}
eval: {every: 15}
