"""One file per framework. Each is imported only when a tensor of that framework turns up."""
