# What Tandem builds and runs with. The checks' Python tools are in tests/environment.yml.
channels: [conda-forge]
dependencies:
  - gxx=15
  - cmake=4
  - ninja=1
  - ccache=4
  - libtorch=2.14.1=cpu_mkl*
  - onednn=3.13
  - libhwy=1.4
  - libarrow=25.0
  - libparquet=25.0
  - libsentencepiece=0.2.1
  - libcrc32c=1.1
  - libutf8proc=2.11
  - openmpi=5.0
  - libzenohc=1.7
  - openssl=3
  - simdjson=4.6
  - cli11=2.7
  - yaml-cpp=0.8
  - nlohmann_json=3.12
  - spdlog=1.17
  - fmt=12.1
  - libcurl=8
  - xxhash=0.8
  - gtest=1.18
  - benchmark=1.9
