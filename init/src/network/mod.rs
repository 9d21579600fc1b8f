//! The network.

pub async fn run(_node: std::sync::Arc<crate::node::Node>) -> anyhow::Result<()> {
    Ok(())
}
