"""The parts that architectures are built from. Each block reads its own keys and tensors."""
