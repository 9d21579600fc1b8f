//! The programs that run on a node, as `build.rs` made them.

pub const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ashlar-init"));
pub const ROLE_MANAGER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ashlar-role-manager"));
