"""The subcommands of `winnow`, one per module."""
