"""The runner, the interfaces that a target implements, their registry, and the emulator."""
