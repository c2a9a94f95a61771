"""The autoencoders that learn bases, and the networks built on them."""
