//! A worker's local volumes. The elected controller asks for changes in one annotation of the Node, and the worker
//! says what it holds in another.
//!
//! A volume is made only for a new claim, and deleted only on an order that names it. So one whose disk is missing is
//! never replaced by an empty one, and one that Kubernetes has forgotten is kept.

mod store;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use ashlar_daemon::task;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use self::store::Store;
pub use self::store::{MOUNTS, detach_loops};
use crate::client::{Client, Mirror, global};
use crate::controllers::nodes::Node;
use crate::{balancer, read_json};

/// Where each data disk that is mounted is, by its name.
pub const DISKS_FILE: &str = "disks.json";
pub const ORDERS_ANNOTATION: &str = "ashlar/volume-orders";
pub const REPORT_ANNOTATION: &str = "ashlar/volumes";
const LOOK_EVERY: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// NAMESPACE/NAME of the claim that it was made for.
    pub claim: String,
    pub bytes: u64,
    /// A raw device, not a file system.
    pub is_block: bool,
    /// The data disk that it is on. Empty for the state volume.
    pub disk: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    Create(Volume),
    Grow(u64),
    Delete,
}

/// By the volume's name.
pub type Orders = BTreeMap<String, Order>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub held: BTreeMap<String, Volume>,
    /// Why an order was not carried out, or a volume cannot be used.
    pub failures: BTreeMap<String, String>,
}

/// "pvc-" and a claim's uid. It is safe in a path.
pub fn is_name(name: &str) -> bool {
    name.strip_prefix("pvc-")
        .is_some_and(|uid| uid.len() == 36 && uid.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit()))
}

/// What a PersistentVolume names. It is not there until the volume is ready, so no pod can write beneath it.
pub fn path(name: &str, is_block: bool) -> String {
    format!("{MOUNTS}{name}/{}", if is_block { "device" } else { "data" })
}

async fn carry_out(orders: &Orders) -> Result<Report> {
    let (store, mut failures) = (Store::new(read_json(DISKS_FILE)?), BTreeMap::new());
    let held = store.volumes()?;
    for (name, order) in orders.iter().filter(|(name, _)| is_name(name)) {
        let done = match (order, held.get(name)) {
            (Order::Create(volume), None) => store.create(name, volume).await,
            (Order::Grow(bytes), Some(volume)) if *bytes > volume.bytes => {
                store.grow(name, volume, *bytes).await
            }
            (Order::Delete, Some(volume)) => store.delete(name, volume).await,
            _ => Ok(()),
        };
        failures.extend(done.err().map(|error| (name.clone(), format!("{error:#}"))));
    }
    let held = store.volumes()?;
    for (name, volume) in &held {
        failures
            .extend(store.attach(name, volume).await.err().map(|error| (name.clone(), format!("{error:#}"))));
    }
    Ok(Report { held, failures })
}

async fn follow_node((id, mirror): (String, Mirror<Node>)) -> Result<()> {
    let path = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{id}");
    match Client::local(balancer::PORT).await?.follow(&path, Node::of, &mirror).await? {}
}

async fn send(id: &str, report: &Report) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {REPORT_ANNOTATION: json!(report).to_string()}}});
    Ok(Client::local(balancer::PORT).await?.merge(&format!("/api/v1/nodes/{id}"), &patch).await.map(drop)?)
}

/// It attaches what the node holds whether or not the API answers.
pub async fn run(id: &str) -> Result<()> {
    let mirror = Mirror::default();
    let (mut nodes, mut logged) = (mirror.subscribe(), BTreeMap::new());
    task::supervise("Node", (id.to_owned(), mirror.clone()), follow_node);
    loop {
        let node = nodes.borrow_and_update().as_ref().and_then(|nodes| nodes.get(&global(id)).cloned());
        let report = carry_out(&node.as_ref().map(|node| node.orders.clone()).unwrap_or_default()).await?;
        for (name, why) in report.failures.iter().filter(|(name, why)| logged.get(*name) != Some(*why)) {
            log::warn!("{name}: {why}");
        }
        if node.is_some_and(|node| node.volumes.as_ref() != Some(&report))
            && let Err(error) = send(id, &report).await
        {
            log::warn!("cannot report the volumes: {error:#}");
        }
        logged = report.failures;
        let _ = timeout(LOOK_EVERY, nodes.changed()).await;
    }
}
