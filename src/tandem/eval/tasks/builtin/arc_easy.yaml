# Clark et al. 2018: school science questions.
data: hf://datasets/allenai/ai2_arc/ARC-Easy/test-*.parquet
examples: hf://datasets/allenai/ai2_arc/ARC-Easy/train-*.parquet
context: "Question: {{ question }}\nAnswer:"
choices: "{{ choices.text }}"
answer: "{{ index(choices.label, answerKey) }}"
