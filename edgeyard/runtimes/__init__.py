"""One runner a target behind one small contract, the engine builder, and the emulator."""
