//! Starts QEMU.
