"""What the author of a kernel calls. It traces to jaxprs, and knows nothing of the IR."""
