//! A command that runs in a VM, and its streams.
