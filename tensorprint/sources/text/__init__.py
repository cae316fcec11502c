"""Reading a tensor from text, such as a log, a CSV file or a printed array.

`parsing` is the entry point. `openings` finds where a bracketed tensor starts, and `bracketed` (with
`nesting`) or `print_tensor` cuts it out. Without brackets, `rows` (with `lines` and `delimiters`)
finds rows of numbers. Each gives a `TensorText`, whose words `values` converts to an array.

In all of these modules, an argument `line` is the number of the line on which `text` starts.
"""
