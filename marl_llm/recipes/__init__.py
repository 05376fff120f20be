"""Ways of training that plug in at a seam: the choice of problems, the reward, the batch or the loss."""
