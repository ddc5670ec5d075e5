"""What a kernel is asked to compute: shapes, types, layouts and tensors."""
