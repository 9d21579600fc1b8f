//! The index of kernel modules.
