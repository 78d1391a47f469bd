# Amini et al. 2019: word problems, whose options read "a ) 38 , b ) 27 , ... , e ) none".
data: hf://datasets/allenai/math_qa@fafb9f7ee5b9ec4da9499f9c4177a4c91389f2d6/default/test
examples: hf://datasets/allenai/math_qa@fafb9f7ee5b9ec4da9499f9c4177a4c91389f2d6/default/train
context: "Question: {{ Problem }}\nAnswer:"
choices: '{{ findall(options, "[a-d] \\) .*?, |e \\) .*$") | sub("^.{4}|[ ,]+$", "") }}'
answer: '{{ index(["a", "b", "c", "d", "e"], correct) }}'
