# Five roles read one text of 1,000 tokens. They learn from short ones, by a warm start.
# Score the run with and without KVCOMM: marl-llm eval RUN kvcomm=true
# measured: performance.md#kvcomm
env:
  id: long_text
  args: {people: 2, sentences: 120, train_sentences: [10, 16]}
sampling: {max_new_tokens: 12}
supervised: {steps: 32, batch: 2, lr: 7.0e-4}
train: {steps: 32, episodes_per_step: 2}
eval: {every: 0, episodes: 50}
