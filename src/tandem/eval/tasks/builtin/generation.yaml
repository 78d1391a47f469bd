# Records of an input and a target, or of a prompt and a completion: generation=FILE.
type: generation
context: '{% if exists("input") %}{{ input }}{% else %}{{ prompt }}{% endif %}'
target: '{% if exists("input") %}{{ target }}{% else %}{{ completion }}{% endif %}'
