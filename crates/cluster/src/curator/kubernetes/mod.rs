//! What the curator stores and issues for Kubernetes: subnets, drains, bundles, kubeconfigs and certificates.

pub(super) mod admins;
mod credentials;
pub mod pki;
pub(super) mod rules;
pub(super) mod trials;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

pub use self::admins::{record_bound_admins, valid_admins};
pub use self::credentials::{API_ADDRESS_USER, ETCD_PREFIX, PROXY_USER};
pub use self::rules::{holds_data, is_among, is_worker};
use super::leader::{WHO, plain};
use super::records::Records;
use super::{Curator, now};

const POLL: Duration = Duration::from_millis(500);

/// Any curator may: of two that decide the same, the second finds nothing to do.
pub(super) async fn settle_records(curator: Arc<Curator>) -> Result<()> {
    loop {
        sleep(POLL).await;
        let decide = |records: &Records| Ok(rules::settle(records, now()));
        while curator.store.current().is_ok_and(|open| !rules::settle(&open.records, now()).edits.is_empty())
        {
            curator.store.change(WHO, decide).await.map_err(plain)?;
        }
    }
}
