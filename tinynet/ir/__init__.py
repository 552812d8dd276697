"""The intermediate representation: symbolic tensors, variables, and the tools that rewrite their graphs."""
