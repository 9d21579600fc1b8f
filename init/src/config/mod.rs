//! The node config.

use std::sync::Arc;

use anyhow::{Result, bail};
use ashlar_formats::node_config::ConfigRequest;
use ashlar_formats::signed::Envelope;

use crate::node::Node;

/// Awaited before any duty starts. `node.config` begins as the default from the image.
pub async fn load(_node: &Arc<Node>) -> Result<()> {
    Ok(())
}

pub async fn run(_node: Arc<Node>) -> Result<()> {
    Ok(())
}

pub async fn handle(_node: &Arc<Node>, _request: ConfigRequest) -> Result<serde_json::Value> {
    bail!("this node's config cannot be changed")
}

/// The signed config that the node keeps, if it has any but the image's own. Never one on trial.
pub fn envelope() -> Option<Envelope> {
    None
}
