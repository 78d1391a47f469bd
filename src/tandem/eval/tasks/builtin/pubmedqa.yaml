# Jin et al. 2019: all 1,000 labelled questions on abstracts. The authors' own file has its field
# names in capitals.
data: hf://datasets/qiaojin/PubMedQA/pqa_labeled/train-*.parquet
context: |-
  {% if exists("CONTEXTS") %}Abstract: {{ join(CONTEXTS, "\n") }}
  Question: {{ QUESTION }}{% else %}Abstract: {{ join(context.contexts, "\n") }}
  Question: {{ question }}{% endif %}
  Answer:
choices: ["yes", "no", "maybe"]
answer: '{{ index(["yes", "no", "maybe"], final_decision) }}'
