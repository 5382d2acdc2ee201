"""The runtime that compiles programs with CmdStan."""
