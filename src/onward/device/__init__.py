"""What differs between a CPU and a GPU. The trainer reaches `torch.cuda` only through this package."""
