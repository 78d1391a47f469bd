tandem_library(optim tandem_ops)
