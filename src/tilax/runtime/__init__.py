"""What compiled kernels need from the machine: a C compiler, a disk cache, and XLA's custom-call handlers."""
