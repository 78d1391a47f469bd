# Paperno et al. 2016, as OpenAI prepared it: the last word of a passage.
type: completion
data: hf://datasets/EleutherAI/lambada_openai/data/lambada_test.jsonl
context: '{{ sub(text, " [^ ]*$", "") }}'
target: '{{ sub(text, "(?s)^.* ", "") }}'
