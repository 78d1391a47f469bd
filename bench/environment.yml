# Additional baselines for `./run table`, and its text corpora.
channels: [conda-forge]
dependencies:
  - python=3.13
  - llama.cpp=*=cpu*
  - nltk_data=2022.05.27
  - pip
  - pip:gguf
  - pip:gigatoken
  - pip:tiktoken
  - pip:tokenizers==1.0.1
