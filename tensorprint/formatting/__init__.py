"""Values to cells, cells to lines, and lines to text, ANSI or HTML."""
