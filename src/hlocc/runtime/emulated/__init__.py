"""Stand-ins for HIP and RCCL, whose GPUs are the emulator."""
