"""Training one model on several processes: the process group, DDP and FSDP."""
