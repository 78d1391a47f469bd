# The packages that `./run soak` needs in addition to tests/environment.yml.
channels: [conda-forge]
dependencies:
  - clangxx=22.1.0
  - compiler-rt=22.1.0
  - libgcc-devel_linux-64=16
  - libstdcxx-devel_linux-64=16
  - rattler-build
  - fish
  - zsh
