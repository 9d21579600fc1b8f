//! A root over HTTP.

use std::path::PathBuf;

use anyhow::{Result, bail};
use ashlar_formats::cmdline::BootArgs;
use ashlar_formats::signed::Envelope;

pub struct Session {}

impl Session {
    pub fn installs(&self) -> bool {
        false
    }

    pub fn node_config(&self) -> Option<&Envelope> {
        None
    }
}

/// Runs in the initramfs. Gives a block device that holds the root.
pub async fn fetch_root(_args: BootArgs) -> Result<(PathBuf, Session)> {
    bail!("this image cannot boot from the network")
}

/// Reports progress to the server. Runs in every boot.
pub async fn run(_node: std::sync::Arc<crate::node::Node>) -> Result<()> {
    Ok(())
}
