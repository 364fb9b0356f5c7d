# What each `algo` changes. It lies over the profile, and under the task's own defaults.

grpo: {}

ppo:
  batch: {passes: 4}
  loss: {dual_clip: null}
  kl: {coef: 0.05, estimator: k1, in_reward: true}

# One plain policy-gradient update on each reply's summed log-probability.
magrpo:
  advantage: {std: population, eps: 0.0, min_std: 1.0e-6}
  loss: {aggregate: sequence_sum, importance_cap: null}
  kl: {estimator: k3, in_reward: true}
