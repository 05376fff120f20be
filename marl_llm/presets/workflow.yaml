# A chain of two roles from configuration alone, on generated word problems, with MARFT.
env:
  id: workflow
  args:
    roles:
      reasoner: Write the calculation.
      actor: Give the number.
algorithm: {name: marft}
sampling: {max_new_tokens: 16}
train: {steps: 30}
