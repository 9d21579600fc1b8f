//! The clock.

pub async fn run(_node: std::sync::Arc<crate::node::Node>) -> anyhow::Result<()> {
    Ok(())
}

/// Called at shutdown, while /var is still mounted.
pub async fn save() {}
