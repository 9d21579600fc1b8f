//! Storage.

use std::sync::Arc;

use anyhow::Result;
use ashlar_formats::storage::{StorageRequest, VolumeState};
use rustix::mount::{MountFlags, mount};

use crate::node::Node;

pub async fn run(node: Arc<Node>) -> Result<()> {
    mount("tmpfs", "/var", "tmpfs", MountFlags::empty(), c"mode=0755")?;
    node.update(|status| status.storage.state = VolumeState::Mounted);
    Ok(())
}

pub async fn handle(_node: &Arc<Node>, _request: StorageRequest) -> Result<serde_json::Value> {
    anyhow::bail!("this node has no volumes")
}

/// Called last at shutdown, when every process is gone and init has unmounted what it could.
pub async fn close(_node: &Arc<Node>) {}
