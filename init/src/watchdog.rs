//! The hardware watchdog.

/// Runs from the start of init, before there is a root. Publishes the name of the device that it feeds.
pub async fn run(_feeding: tokio::sync::watch::Sender<Option<String>>) -> anyhow::Result<()> {
    Ok(())
}
