tandem_library(ops tandem_runtime)
