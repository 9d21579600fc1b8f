//! Serves claims with the workers' local volumes. `plan` decides; this reads the objects and makes the changes.

mod plan;

use std::collections::BTreeSet;

use anyhow::Result;
use ashlar_formats::units::MIB;
use serde_json::{Value, json};
use tokio::time::sleep;

use self::plan::{Claim, Class, Published, Step};
use super::nodes::Node;
use super::{PAUSE, REST, unless_refused, warn};
use crate::client::{Client, Error, Key, Listed, Method, Mirror, snapshot};
use crate::volumes::{self, ORDERS_ANNOTATION, Volume};

pub const CLASS: &str = "ashlar-local";
pub const PROVISIONER: &str = "ashlar/local";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const VOLUMES: &str = "/api/v1/persistentvolumes";
const CLAIM_KIND: &str = "PersistentVolumeClaim";

fn claim_path((namespace, name): &Key) -> String {
    format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
}

fn storage(bytes: u64) -> Value {
    json!({"storage": format!("{}Mi", bytes / MIB)})
}

/// One whose `claim` is gone is retained, and shows as Released.
fn persistent_volume(name: &str, node: &str, volume: &Volume, claim: Option<(&Claim, &Class)>) -> Value {
    let (namespace, claim_name) = volume.claim.split_once('/').unwrap_or_default();
    let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    json!({
        "metadata": {"name": name, "annotations": {PROVISIONED_BY: PROVISIONER}},
        "spec": {
            "capacity": storage(volume.bytes),
            "accessModes": claim.map_or(json!(["ReadWriteOnce"]), |(claim, _)| json!(claim.modes)),
            "volumeMode": if volume.is_block { "Block" } else { "Filesystem" },
            "storageClassName": claim.map_or(CLASS, |(claim, _)| &claim.class),
            "persistentVolumeReclaimPolicy": claim.map_or("Retain", |(_, class)| &class.reclaim_policy),
            "claimRef": {"namespace": namespace, "name": claim_name, "uid": name.strip_prefix("pvc-")},
            "local": {"path": volumes::path(name, volume.is_block)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        },
    })
}

/// `warned` has the claims that were told why they wait.
async fn take(client: &Client, step: Step<'_>, warned: &mut BTreeSet<String>) -> Result<(), Error> {
    let answer = match step {
        Step::Order(node, orders) => {
            let text = (!orders.is_empty()).then(|| json!(orders).to_string());
            client
                .merge(
                    &format!("/api/v1/nodes/{node}"),
                    &json!({"metadata": {"annotations": {ORDERS_ANNOTATION: text}}}),
                )
                .await
        }
        Step::Publish { name, node, volume, claim } => {
            client.send(Method::POST, VOLUMES, &persistent_volume(name, node, volume, claim)).await
        }
        Step::Withdraw(name, Published { version, .. }) => {
            client
                .send(
                    Method::DELETE,
                    &format!("{VOLUMES}/{name}"),
                    &json!({"preconditions": {"resourceVersion": version}}),
                )
                .await
        }
        Step::ShowVolumeSize(name, bytes) => {
            client.merge(&format!("{VOLUMES}/{name}"), &json!({"spec": {"capacity": storage(bytes)}})).await
        }
        Step::ShowClaimSize(key, bytes) => {
            client
                .merge(
                    &format!("{}/status", claim_path(key)),
                    &json!({"status": {"capacity": storage(bytes)}}),
                )
                .await
        }
        Step::Warn(key, claim, reason, why) if warned.insert(claim.uid.clone()) => {
            return warn(client, CLAIM_KIND, (key, &claim.uid), reason, &why).await;
        }
        Step::Warn(..) => return Ok(()),
        Step::Reschedule(key, claim) => {
            client
                .merge(
                    &claim_path(key),
                    &json!({"metadata": {"uid": claim.uid, "annotations": {SELECTED_NODE: null}}}),
                )
                .await
        }
    };
    unless_refused("volumes", answer)
}

pub async fn reconcile(client: &Client, nodes: &Mirror<Node>) -> Result<()> {
    let (all_claims, all_volumes, all_classes) = (Mirror::default(), Mirror::default(), Mirror::default());
    let (mut claims, mut volumes, mut classes) =
        (all_claims.subscribe(), all_volumes.subscribe(), all_classes.subscribe());
    let (mut nodes, mut warned) = (nodes.subscribe(), BTreeSet::new());
    let rounds = async {
        loop {
            let (on, asked): (Listed<Node>, Listed<Claim>) =
                (snapshot(&mut nodes).await, snapshot(&mut claims).await);
            let (published, offered) = (snapshot(&mut volumes).await, snapshot(&mut classes).await);
            for step in plan::steps(&on, &asked, &published, &offered) {
                take(client, step, &mut warned).await?;
            }
            sleep(PAUSE).await;
            tokio::select! {
                changed = nodes.changed() => changed?,
                changed = claims.changed() => changed?,
                changed = volumes.changed() => changed?,
                changed = classes.changed() => changed?,
                () = sleep(REST) => warned.clear(),
            }
        }
    };
    tokio::select! {
        ended = rounds => ended,
        Err(error) = client.follow("/api/v1/persistentvolumeclaims", Claim::of, &all_claims) => Err(error.into()),
        Err(error) = client.follow(VOLUMES, Published::of, &all_volumes) => Err(error.into()),
        Err(error) = client.follow("/apis/storage.k8s.io/v1/storageclasses", Class::of, &all_classes) => Err(error.into()),
    }
}
