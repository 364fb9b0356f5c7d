# What each `algo` changes. A task's defaults lie over its own algorithm, and under any other.

grpo: {}

# No division by a group's spread or a reply's length, each of which biases the gradient.
dr_grpo:
  advantage: {std: none}
  loss: {aggregate: budget_mean, dual_clip: null}
  kl: {coef: 0.0}

dapo:
  batch: {minibatches: 4, refills: 9}
  advantage: &standardized {std: sample, eps: 1.0e-4}
  overlong: {share: 0.2}
  loss: {aggregate: token_mean, clip: 0.2, clip_high: 0.28, dual_clip: null}
  kl: {coef: 0.0}

gspo:
  batch: {minibatches: 4}
  advantage: *standardized
  loss: {aggregate: sequence_mean, ratio: sequence_mean, clip: 3.0e-4, clip_high: 4.0e-4, dual_clip: null}
  kl: {coef: 0.0}

cispo:
  batch: {minibatches: 4}
  advantage: *standardized
  loss: {aggregate: token_mean, objective: cispo, clip_high: 4.0}
  kl: {coef: 0.0}

# A reply is one action. Each of its tokens carries the whole ratio, so their mean is the reply's loss.
rloo:
  advantage: {baseline: leave_one_out, std: none}
  loss: {aggregate: sequence_mean, ratio: sequence, dual_clip: null}
  kl: {coef: 0.05, estimator: k1, in_reward: true}

reinforce_pp:
  loss: {aggregate: token_mean, dual_clip: null}
  kl: {coef: 0.01, estimator: k1, in_reward: true}

ppo:
  batch: {passes: 4}
  loss: {dual_clip: null}
  kl: {coef: 0.05, estimator: k1, in_reward: true}

# One plain policy-gradient update on each reply's summed log-probability.
magrpo:
  advantage: {std: population, eps: 0.0, min_std: 1.0e-6}
  loss: {aggregate: sequence_sum, importance_cap: null}
  kl: {estimator: k3, in_reward: true}

# CISPO on the mean of each prompt's tokens. Groups with equal rewards are left out, and easy rows are not seen again.
scalerl:
  batch: {minibatches: 4, drop_flat: true}
  advantage: {std: batch, eps: 1.0e-4}
  loss: {aggregate: prompt_mean, objective: cispo, clip_high: 4.0}
  retire: {reward: 0.9, comeback: 0.0}
  kl: {coef: 0.0}

distill:
  distill: {coef: 1.0}
  batch: {refills: 0}
  kl: {coef: 0.0}

sft:
  warmup: {steps: 0}
  checkpoint: {best_by: -eval/loss}
  kl: {coef: 0.0}

dpo:
  checkpoint: {best_by: -eval/loss}
  kl: {coef: 0.1}
