"""The CLI: argument parsing, messages and exit codes. Only a running command imports torch."""
