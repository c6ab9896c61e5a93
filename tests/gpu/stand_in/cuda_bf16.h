// nccl.h includes this, but uses nothing from it.
