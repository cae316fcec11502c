"""The `tensorprint` command. Each subcommand's module has `configure(parser)` and `run(args)`."""
