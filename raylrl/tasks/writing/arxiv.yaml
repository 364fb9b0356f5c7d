extends: profiles.yaml

all:
  reward:
    words: &published_words [128, 256]
    length_ratio: [0.8, 1.3, 1.6, 2.0]
    vocabulary_ratio: [0.5, 0.7, 1.3, 1.7]
    jaccard_cap: 0.23
    transitions_in: both

cpu:
  data: {train: ./abstracts.jsonl}
  steps: 15
  joint_mode: cross  # Each reply is scored with every partner's, which takes most of the partner's luck out.
  batch: {prompts: 2, group_size: 8}
  eval: {samples: 3}  # The reward has little room to rise, and one pair for each row would hide that in noise.
  reward: {words: [16, 256]}
  # A model this small writes until it is cut off, so it would never try the lengths that the reward asks for.
  models:
    agent_0: {sampling: &first {max_tokens: 28}}
    agent_1: {sampling: &second {max_tokens: 40}}
    untrained_0: {sampling: *first}
    untrained_1: {sampling: *second}
    single: {sampling: {max_tokens: 68}}
  when:
    command=score:
      joint_mode: aligned
      reward: {words: *published_words}

gpu:
  data: &abstracts {train: "OpenMLRL/arXiv_abstract:train[:1100]", eval: "OpenMLRL/arXiv_abstract:val[:1100]"}

paper:
  data: *abstracts
