# A reward in plain words:
#   raylrl run config=examples/rubric.yaml models.judge.url=URL models.judge.path=NAME
task: prompts
data: {train: examples/questions.jsonl}
rubric: >
  A good reply answers the question in its first sentence, in words that a child of ten would know.
  Take points off for jargon, for padding, and for anything untrue.
