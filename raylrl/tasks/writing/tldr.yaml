extends: profiles.yaml

cpu:
  data: {train: ./posts.jsonl}

gpu:
  data: &posts {train: "trl-lib/tldr:train[:1100]", eval: "trl-lib/tldr:test[:1100]"}

paper:
  data: *posts
