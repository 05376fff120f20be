# Two roles in sequence and only a final team reward. The algorithm's settings are its defaults.
env: {id: "experiments/relay.py:Relay"}
roles:
  speaker: {system: You are the speaker.}
  listener: {system: You are the listener.}
sampling: {max_new_tokens: 3}
train: {steps: 60, episodes_per_step: 8}
eval: {every: 0, episodes: 200}
