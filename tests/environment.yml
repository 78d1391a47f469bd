# The oracle, the peer and the linters. Training needs none of them.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - gperftools
  - pytest
  - pytest-xdist
  - pyyaml
  - jsonschema
  - zstandard
  - nltk
  - einops
  - pillow
  - seaweedfs
  - clang-tools=22.1.0
  - clang-22=22.1.0  # the compiler headers that clang-tidy needs
  - pip
  - pip:transformers==5.27.*
  - pip:ruff==0.17.*
  - pip:mypy==2.5.*
  - pip:gcp-storage-emulator
  - pip:sentencepiece
  - pip:protobuf
  - pip:pyarrow
  - pip:tfrecord
  - pip:rake-nltk
  - pip:torch-optimizer
  - pip:lm-eval==0.4.13
  - pip:accelerate
  - pip:peft
  - pip:tensorboard
  - pip:wandb
  # Without their dependencies, most of which the models do not use, and some of which no longer build.
  - bare:trl==1.21.1  # for its copies of published chat templates
  - bare:dalle-pytorch==1.6.6
  - bare:rotary-embedding-torch==0.1.5
  - bare:taming-transformers-rom1504==0.0.6
