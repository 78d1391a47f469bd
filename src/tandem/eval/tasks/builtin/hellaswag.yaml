# Zellers et al. 2019: scene continuation. Its WikiHow part has tags in brackets, which are removed.
# Records that are clean already have query, choices and gold.
data: hf://datasets/Rowan/hellaswag/data/validation-*.parquet
examples: hf://datasets/Rowan/hellaswag/data/train-*.parquet
context: |-
  {% if exists("query") %}{{ query }}{% else -%}
  {{ strip(activity_label + ": " + ctx_a + " " + sentence_case(ctx_b))
     | sub(" \\[title\\]", ". ") | sub("\\[.*?\\]", "") | sub("  ", " ") }}{% endif %}
choices: |-
  {% if exists("query") %}{{ choices }}{% else -%}
  {{ strip(endings) | sub(" \\[title\\]", ". ") | sub("\\[.*?\\]", "") | sub("  ", " ") }}{% endif %}
answer: '{% if exists("query") %}{{ gold }}{% else %}{{ label }}{% endif %}'
