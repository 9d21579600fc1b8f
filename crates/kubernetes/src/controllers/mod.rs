//! The controllers that keep Kubernetes as the cluster's records say, and that serve its claims and load balancers.
//!
//! They run inside the curator of each node that has the controller role, and one of those is elected to act.

mod admins;
mod bundles;
mod defaults;
pub(crate) mod load_balancers;
pub(crate) mod nodes;
mod quantity;
mod volumes;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ashlar_cluster::curator::{Curator, has_role};
use ashlar_daemon::task;
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::API_PORT;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::client::{Client, Error, Key, Method, Mirror};
use crate::election::{self, Terms};

const LEASE: Terms = Terms { name: "ashlar-curator", free_after: Duration::from_secs(60) };
const POLL: Duration = Duration::from_secs(2);
/// Between the rounds of a controller, however much changes.
const PAUSE: Duration = Duration::from_millis(200);
/// Between rounds when nothing changes.
const REST: Duration = Duration::from_secs(30);

/// They run on the current runtime until that ends.
pub fn start(curator: Arc<Curator>) {
    task::supervise("Kubernetes", curator, run);
}

fn is_controller(curator: &Curator) -> bool {
    let Ok(open) = curator.store().current() else { return false };
    open.records.nodes.get(curator.id()).is_some_and(|own| has_role(own, KUBERNETES_CONTROLLER))
}

/// A mirror may be a moment old, so a refusal is only noted: the change that explains it starts another round.
fn unless_refused(what: &str, answer: Result<Value, Error>) -> Result<(), Error> {
    match answer {
        Err(Error::Refused(404 | 409, _)) | Ok(_) => Ok(()),
        Err(Error::Refused(_, why)) => {
            log::warn!("{what}: {why}");
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// Says what is wrong where `kubectl describe` shows it, once for as long as Kubernetes keeps events.
async fn warn(
    client: &Client,
    kind: &str,
    ((namespace, name), uid): (&Key, &str),
    reason: &str,
    message: &str,
) -> Result<(), Error> {
    let now = ashlar_api::access::date(ashlar_cluster::curator::now());
    let event = json!({
        "metadata": {"name": format!("{uid}.{}", reason.to_ascii_lowercase())},
        "involvedObject": {"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "ashlar"},
        "firstTimestamp": now,
        "lastTimestamp": now,
    });
    unless_refused(
        name,
        client.send(Method::POST, &format!("/api/v1/namespaces/{namespace}/events"), &event).await,
    )
}

/// Waits until this node is a controller whose API server is ready.
async fn connect(curator: &Curator) -> Result<Client> {
    let mut credentials = None;
    loop {
        sleep(POLL).await;
        if !is_controller(curator) {
            continue;
        }
        let (authority, identity) = match &credentials {
            Some(made) => made,
            None => credentials.insert(curator.controller_credentials()?),
        };
        if let Ok(client) =
            Client::connect((Ipv4Addr::LOCALHOST, API_PORT).into(), authority, Some(identity)).await
        {
            loop {
                match client.get("/readyz").await {
                    Ok(_) => return Ok(client),
                    Err(Error::Refused(..)) => sleep(POLL).await,
                    Err(Error::Unreachable(_)) => break,
                }
            }
        }
    }
}

async fn run(curator: Arc<Curator>) -> Result<()> {
    let client = connect(&curator).await?;
    // The elected one may be of a version that does not grant these.
    defaults::grant_rights(&client).await?;
    let mut lease = election::win(&client, LEASE, curator.id()).await?;
    log::info!("elected to keep Kubernetes's Nodes and bundles");
    let mirror = Mirror::default();
    tokio::try_join!(
        lease.hold(),
        async { anyhow::Ok(client.follow("/api/v1/nodes", nodes::Node::of, &mirror).await?) },
        admins::reconcile(&curator, &client),
        defaults::reconcile(&curator, &client),
        nodes::reconcile(&curator, &client, &mirror),
        volumes::reconcile(&client, &mirror),
        load_balancers::reconcile(&curator, &client, &mirror),
        bundles::reconcile(&curator, &client)
    )
    .map(|_| ())
}
