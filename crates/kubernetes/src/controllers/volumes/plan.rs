//! From claims, PersistentVolumes and what the workers hold to the next steps. A pure function.
//!
//! Every volume that a worker holds has a PersistentVolume, and is deleted only when Kubernetes has released that.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_formats::units::MIB;
use serde_json::Value;

use super::{PROVISIONED_BY, PROVISIONER, SELECTED_NODE};
use crate::client::{Key, Listed, global, items, text};
use crate::controllers::nodes::Node;
use crate::controllers::quantity;
use crate::volumes::{self, Order, Orders, Volume};

/// Less leaves ext4 no room for a journal.
const SMALLEST: u64 = 16 * MIB;

fn size(object: &Value, pointer: &str) -> u64 {
    quantity::bytes(text(object, pointer)).unwrap_or(0)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub uid: String,
    pub class: String,
    pub modes: Vec<String>,
    /// The one that the scheduler chose.
    node: String,
    /// The PersistentVolume that it is bound to.
    volume: String,
    bytes: u64,
    /// In its status.
    shown_bytes: u64,
    is_block: bool,
    is_deleted: bool,
    refusal: Option<&'static str>,
}

impl Claim {
    pub fn of(object: &Value) -> Self {
        let modes: Vec<String> =
            items(object, "/spec/accessModes").iter().map(|it| text(it, "").into()).collect();
        let refusal = if modes.iter().any(|mode| mode.ends_with("Many")) {
            Some("a local volume is on one node; ask for ReadWriteOnce, or use an nfs volume")
        } else if ["dataSource", "dataSourceRef", "selector"].iter().any(|key| !object["spec"][key].is_null())
        {
            Some("a local volume starts empty; remove dataSource and selector")
        } else {
            None
        };
        let asked = quantity::bytes(text(object, "/spec/resources/requests/storage"));
        Self {
            uid: text(object, "/metadata/uid").into(),
            class: text(object, "/spec/storageClassName").into(),
            modes,
            node: text(&object["metadata"]["annotations"][SELECTED_NODE], "").into(),
            volume: text(object, "/spec/volumeName").into(),
            bytes: asked
                .and_then(|bytes| bytes.max(SMALLEST).checked_next_multiple_of(MIB))
                .unwrap_or(u64::MAX),
            shown_bytes: size(object, "/status/capacity/storage"),
            is_block: object["spec"]["volumeMode"] == "Block",
            is_deleted: !object["metadata"]["deletionTimestamp"].is_null(),
            refusal,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class {
    is_ours: bool,
    disk: String,
    pub reclaim_policy: String,
    refusal: Option<&'static str>,
}

impl Class {
    pub fn of(object: &Value) -> Self {
        let has_more =
            object["parameters"].as_object().is_some_and(|all| all.keys().any(|key| key != "disk"));
        let refusal = if has_more || !items(object, "/mountOptions").is_empty() {
            Some("its StorageClass may have only the parameter `disk`, and no mountOptions")
        } else if object["volumeBindingMode"] != "WaitForFirstConsumer" {
            Some("its StorageClass needs volumeBindingMode: WaitForFirstConsumer")
        } else {
            None
        };
        let [disk, reclaim_policy] = ["/parameters/disk", "/reclaimPolicy"].map(|at| text(object, at).into());
        Self { is_ours: object["provisioner"] == PROVISIONER, disk, reclaim_policy, refusal }
    }
}

/// A PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Published {
    pub version: String,
    /// None if it is not one of ours.
    node: Option<String>,
    bytes: u64,
    /// Its claim is gone, and its policy is to delete it.
    is_doomed: bool,
}

impl Published {
    pub fn of(object: &Value) -> Self {
        let node =
            text(object, "/spec/nodeAffinity/required/nodeSelectorTerms/0/matchExpressions/0/values/0");
        Self {
            version: text(object, "/metadata/resourceVersion").into(),
            node: (object["metadata"]["annotations"][PROVISIONED_BY] == PROVISIONER).then(|| node.into()),
            bytes: size(object, "/spec/capacity/storage"),
            // The phase lags behind a claimRef that was cleared so as to use the volume again.
            is_doomed: object["status"]["phase"] == "Released"
                && object["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
                && !text(object, "/spec/claimRef/uid").is_empty(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    /// All of a node's orders.
    Order(&'a str, Orders),
    Publish {
        name: &'a str,
        node: &'a str,
        volume: &'a Volume,
        claim: Option<(&'a Claim, &'a Class)>,
    },
    Withdraw(&'a str, &'a Published),
    ShowVolumeSize(&'a str, u64),
    ShowClaimSize(&'a Key, u64),
    /// With a reason and a message.
    Warn(&'a Key, &'a Claim, &'static str, String),
    /// Lets the scheduler choose another node.
    Reschedule(&'a Key, &'a Claim),
}

pub fn steps<'a>(
    nodes: &'a Listed<Node>,
    claims: &'a Listed<Claim>,
    published: &'a Listed<Published>,
    classes: &'a Listed<Class>,
) -> Vec<Step<'a>> {
    let (mut steps, mut orders) = (Vec::new(), BTreeMap::<&str, Orders>::new());
    let report = |node: &str| nodes.get(&global(node))?.volumes.as_ref();
    // By node and volume.
    let mut waiting = BTreeMap::new();
    for (key, claim) in claims.iter().filter(|(_, claim)| !claim.is_deleted) {
        if claim.volume.is_empty() {
            let name = format!("pvc-{}", claim.uid);
            let Some(class) = classes.get(&global(&claim.class)).filter(|class| class.is_ours) else {
                continue;
            };
            if let Some(why) = claim.refusal.or(class.refusal) {
                steps.push(Step::Warn(key, claim, "ProvisioningFailed", why.into()));
            } else if claim.node.is_empty() || published.contains_key(&global(&name)) {
            } else if let Some(why) = report(&claim.node).and_then(|report| report.failures.get(&name)) {
                steps.extend([
                    Step::Warn(key, claim, "ProvisioningFailed", format!("{}: {why}", claim.node)),
                    Step::Reschedule(key, claim),
                ]);
            } else if !nodes.contains_key(&global(&claim.node)) {
                steps.push(Step::Reschedule(key, claim));
            } else {
                let (bytes, is_block, disk) = (claim.bytes, claim.is_block, class.disk.clone());
                let volume = Volume { claim: format!("{}/{}", key.0, key.1), bytes, is_block, disk };
                orders.entry(&claim.node).or_default().insert(name.clone(), Order::Create(volume));
                waiting.insert((&*claim.node, name), (claim, class));
            }
        } else if let Some(Published { node: Some(node), bytes, .. }) = published.get(&global(&claim.volume))
        {
            if claim.bytes > *bytes {
                orders.entry(node).or_default().insert(claim.volume.clone(), Order::Grow(claim.bytes));
                let failure = report(node).and_then(|report| report.failures.get(&claim.volume));
                steps.extend(
                    failure.map(|why| Step::Warn(key, claim, "VolumeResizeFailed", format!("{node}: {why}"))),
                );
            } else if (1..*bytes).contains(&claim.shown_bytes) {
                steps.push(Step::ShowClaimSize(key, *bytes));
            }
        }
    }
    let in_use: BTreeSet<_> = claims.values().map(|claim| &claim.volume).collect();
    for ((_, name), volume) in published {
        let Some(node) = &volume.node else { continue };
        let is_doomed = volume.is_doomed && !in_use.contains(name);
        match report(node).map(|report| report.held.get(name)) {
            Some(Some(_)) if is_doomed => {
                drop(orders.entry(node).or_default().insert(name.clone(), Order::Delete))
            }
            Some(Some(held)) if held.bytes > volume.bytes => {
                steps.push(Step::ShowVolumeSize(name, held.bytes))
            }
            Some(None) if is_doomed => steps.push(Step::Withdraw(name, volume)),
            None if is_doomed && !nodes.contains_key(&global(node)) => {
                steps.push(Step::Withdraw(name, volume))
            }
            _ => {}
        }
    }
    for ((_, node), Node { volumes, orders: given, .. }) in nodes {
        for (name, volume) in volumes.iter().flat_map(|report| &report.held) {
            let claim = waiting.get(&(&**node, name.clone())).copied();
            // The name alone must not bind a claim that was not sent to this node.
            let is_anothers =
                claim.is_none() && claims.values().any(|it| it.volume != *name && name.ends_with(&it.uid));
            if volumes::is_name(name) && !is_anothers && !published.contains_key(&global(name)) {
                steps.push(Step::Publish { name, node, volume, claim });
            }
        }
        let wanted = orders.remove(&**node).unwrap_or_default();
        steps.extend((wanted != *given).then_some(Step::Order(node, wanted)));
    }
    steps
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::volumes::Report;

    const UID: &str = "00000000-0000-0000-0000-000000000000";

    proptest! {
        #[test]
        fn data_is_deleted_only_once_released_and_never_made_anew(
            claim in prop::option::of(any::<[bool; 3]>()), doomed in prop::option::of(any::<bool>()), holds in prop::option::of(any::<bool>()),
        ) {
            let (name, volume) = (format!("pvc-{UID}"), Volume { claim: "/c".into(), bytes: SMALLEST, is_block: false, disk: String::new() });
            let claims = Listed::from_iter(claim.map(|[is_bound, is_here, is_deleted]| {
                let (volume, node) = (if is_bound { &name } else { "" }.into(), if is_here { "n" } else { "m" }.into());
                (global("c"), Claim { uid: UID.into(), volume, node, is_deleted, bytes: SMALLEST, ..Claim::default() })
            }));
            let published = Listed::from_iter(doomed.map(|is_doomed| {
                (global(&name), Published { node: Some("n".into()), bytes: SMALLEST, is_doomed, ..Published::default() })
            }));
            let volumes = holds.map(|holds| Report { held: holds.then(|| (name.clone(), volume)).into_iter().collect(), ..Report::default() });
            let nodes = [(global("n"), Node { volumes, ..Node::default() })].into();
            let classes = [(global(""), Class { is_ours: true, ..Class::default() })].into();
            let steps = steps(&nodes, &claims, &published, &classes);
            let order = steps.iter().find_map(|step| if let Step::Order(_, orders) = step { orders.get(&name) } else { None });

            let (is_bound, is_waiting) = (claim.is_some_and(|[is_bound, ..]| is_bound), claim == Some([false, true, false]));
            let is_released = doomed == Some(true) && !is_bound;
            prop_assert_eq!(order == Some(&Order::Delete), is_released && holds == Some(true));
            prop_assert_eq!(steps.iter().any(|it| matches!(it, Step::Withdraw(..))), is_released && holds == Some(false));
            prop_assert_eq!(matches!(order, Some(Order::Create(_))), is_waiting && doomed.is_none());
            let is_due = holds == Some(true) && doomed.is_none() && (claim.is_none() || is_bound || is_waiting);
            prop_assert_eq!(steps.iter().any(|it| matches!(it, Step::Publish { .. })), is_due);
        }
    }
}
