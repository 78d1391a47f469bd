# For NVIDIA GPUs, ./run adds these to environment.yml's packages, replacing its LibTorch and GCC.
# A `pip:` package is installed from PyPI. So is a `bare:` package, but without its dependencies.
channels: [conda-forge]
dependencies:
  - _openmp_mutex=*=*_gnu  # the OpenMP runtime that PyPI's torch loads
  - gxx=15  # the latest version that nvcc supports
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - python=3.13
  - pip
  - pip:torch==2.16.0
  - bare:nvidia-cudnn-frontend==1.36.0  # for its C++ headers
