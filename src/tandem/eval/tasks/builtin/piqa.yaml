# Bisk et al. 2020: which of two ways reaches a physical goal.
data: hf://datasets/baber/piqa/piqa_validation.parquet
examples: hf://datasets/baber/piqa/piqa_train.parquet
context: "Question: {{ goal }}\nAnswer:"
choices: ["{{ sol1 }}", "{{ sol2 }}"]
answer: "{{ label }}"
