"""The intermediate representation: symbolic tensors and variables, and the tools that rewrite and print graphs."""
