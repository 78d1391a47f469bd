# rattler-build build --recipe packaging/conda --channel conda-forge
package:
  name: tandem
  version: "0.2.0"

source:
  path: ../..

build:
  script:
    - >-
      cmake -S . -B conda-build -G Ninja $CMAKE_ARGS -DTANDEM_TESTS=OFF
      -DCMAKE_PREFIX_PATH=$PREFIX -DCMAKE_INSTALL_PREFIX=$PREFIX
    - cmake --build conda-build -j $CPU_COUNT
    - cmake --install conda-build

# The same versions as in environment.yml.
requirements:
  build:
    - gxx_linux-64 16.*
    - cmake 4.4.*
    - ninja 1.*
  host:
    - libtorch 2.14.1.* cpu_mkl*
    - onednn 3.13.*
    - libhwy 1.4.*
    - libarrow 25.0.*
    - libparquet 25.0.*
    - libsentencepiece 0.2.1.*
    - libcrc32c 1.1.*
    - libutf8proc 2.11.*
    - openmpi 5.0.*
    - libzenohc 1.7.*
    - openssl 3.*
    - libpng 1.6.*
    - libjpeg-turbo 3.*
    - libexif 0.6.*
    - simdjson 4.6.*
    - inja 3.5.*
    - re2 2025.*
    - cli11 2.7.*
    - yaml-cpp 0.8.*
    - nlohmann_json 3.12.*
    - spdlog 1.17.*
    - fmt 12.1.*
    - libcurl 8.*
    - xxhash 0.8.*
  # Linked libraries are added by their run exports. These entries pin LibTorch's build variant, and
  # provide the headers that find_package(tandem) needs.
  run:
    - libtorch 2.14.1.* cpu_mkl*
    - cli11 2.7.*
    - inja 3.5.*
    - nlohmann_json 3.12.*

tests:
  - script:
      - tandem --version
      - tandem train $PREFIX/share/tandem/recipes/demo.yaml
      - tandem train $PREFIX/share/tandem/recipes/demo.yaml parallel.processes=2 train.steps=2 output=two

about:
  summary: Trains transformers on one machine, a cluster or a swarm
  license: Apache-2.0
  license_file: LICENSE
