tandem_library(models tandem_ops)
