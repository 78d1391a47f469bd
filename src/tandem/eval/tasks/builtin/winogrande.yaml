# Sakaguchi et al. 2019: which of two words in the blank makes the rest of the sentence likelier.
data: hf://datasets/allenai/winogrande/winogrande_xl/validation-*.parquet
examples: hf://datasets/allenai/winogrande/winogrande_xl/train-*.parquet
context:
  - '{{ sub(sentence, "(?s)_.*", "") }}{{ option1 }}'
  - '{{ sub(sentence, "(?s)_.*", "") }}{{ option2 }}'
choices: '{{ strip(sub(sentence, "^[^_]*_", "")) }}'
answer: '{{ index(["1", "2"], answer) }}'
