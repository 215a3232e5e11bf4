"""Tables to tensors, scaling, and toy problems with known truth."""
