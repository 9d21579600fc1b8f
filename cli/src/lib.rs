//! The `ashlar` command. It is a library only so that the boot tests can drive its VM launcher.

#![doc(hidden)]

mod commands;
mod guest;
mod report;
pub mod vm;

pub use commands::{main, sign_node_config};
