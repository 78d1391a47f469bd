tandem_library(swarm tandem_kernels tandem_parallel OpenSSL::Crypto)
