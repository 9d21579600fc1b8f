//! The last words of a kernel panic.

pub async fn run(_node: std::sync::Arc<crate::node::Node>) -> anyhow::Result<()> {
    Ok(())
}
