//! The node config.

use std::sync::Arc;

use anyhow::Result;
use ashlar_formats::node_config::ConfigRequest;

use crate::node::Node;

/// Awaited before any duty starts. `node.config` begins as the default from the image.
pub async fn load(_node: &Arc<Node>) -> Result<()> {
    Ok(())
}

pub async fn run(_node: Arc<Node>) -> Result<()> {
    Ok(())
}

pub async fn handle(_node: &Arc<Node>, request: ConfigRequest) -> Result<serde_json::Value> {
    match request {}
}
