//! Keeps Kubernetes's Nodes as the records say: their labels, their drains, and that only workers have one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use ashlar_api::v1::NodeRecord;
use ashlar_cluster::curator::kubernetes::is_worker;
use ashlar_cluster::curator::{Change, Curator, Edit, Records, WHO, plain};
use ashlar_formats::cluster::begins_id;
use ashlar_formats::kubernetes::Settings;
use ashlar_formats::text::printable;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::PAUSE;
use crate::client::{Client, Error, Method, Mirror, escaped, global, items, snapshot, text};
use crate::volumes::{ORDERS_ANNOTATION, Orders, REPORT_ANNOTATION, Report};

pub const GVISOR_LABEL: &str = "ashlar/gvisor";
const LABELS_MANAGER: &str = "ashlar-labels";
const DRAIN_MANAGER: &str = "ashlar-drain";
/// In a node's record.
const MAX_VOLUMES: usize = 1000;
const DRAIN_POLL: Duration = Duration::from_secs(2);

type Labels = BTreeMap<String, String>;

#[derive(Clone, Default, PartialEq)]
pub struct Node {
    pub uid: String,
    pub labels: Labels,
    /// The labels that we set, and that anyone else did. Two may set the same value.
    pub ours: BTreeSet<String>,
    pub theirs: BTreeSet<String>,
    pub cordoned_by_us: bool,
    pub is_cordoned: bool,
    pub is_ready: bool,
    pub orders: Orders,
    /// None until it has said.
    pub volumes: Option<Report>,
}

impl Node {
    pub fn of(object: &Value) -> Self {
        let annotation = |name: &str| text(&object["metadata"]["annotations"][name], "");
        let mut node = Self {
            uid: text(object, "/metadata/uid").into(),
            labels: serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default(),
            is_cordoned: object["spec"]["unschedulable"] == true,
            is_ready: items(object, "/status/conditions")
                .iter()
                .any(|it| it["type"] == "Ready" && it["status"] == "True"),
            orders: serde_json::from_str(annotation(ORDERS_ANNOTATION)).unwrap_or_default(),
            volumes: serde_json::from_str(annotation(REPORT_ANNOTATION)).ok(),
            ..Self::default()
        };
        for entry in items(object, "/metadata/managedFields") {
            let (manager, fields) = (text(entry, "/manager"), &entry["fieldsV1"]);
            let keys =
                fields["f:metadata"]["f:labels"].as_object().into_iter().flat_map(|labels| labels.keys());
            let set = if manager == LABELS_MANAGER { &mut node.ours } else { &mut node.theirs };
            set.extend(keys.filter_map(|key| Some(key.strip_prefix("f:")?.to_owned())));
            node.cordoned_by_us |=
                manager == DRAIN_MANAGER && fields["f:spec"]["f:unschedulable"].is_object();
        }
        node
    }

    /// The labels that we are to hold on it, and those that we cannot have.
    fn share(&self, record: &NodeRecord, settings: &Settings) -> (Labels, Vec<String>) {
        let mut wanted = record.labels.clone();
        wanted.retain(|key, _| settings.mirrors_label(key));
        wanted.extend(
            record.roles.iter().map(|role| (format!("node-role.kubernetes.io/{role}"), String::new())),
        );
        wanted.extend(
            record.report.iter().filter(|it| it.has_gvisor).map(|_| (GVISOR_LABEL.into(), "true".into())),
        );
        let mut collisions = Vec::new();
        wanted.retain(|key, value| match self.labels.get(key) {
            None => true,
            Some(found) if found == value => self.ours.contains(key),
            Some(_) if self.ours.contains(key) && !self.theirs.contains(key) => true,
            Some(found) => {
                collisions.push(format!(
                    "the label {key}={value} is not on its Node, where someone else has set {key}={found}; remove one"
                ));
                false
            }
        });
        (wanted, collisions)
    }

    /// Never forces, and by naming the uid never makes a Node that has gone.
    async fn apply(&self, client: &Client, id: &str, manager: &str, mut fields: Value) -> Result<(), Error> {
        (fields["apiVersion"], fields["kind"]) = ("v1".into(), "Node".into());
        (fields["metadata"]["name"], fields["metadata"]["uid"]) = (id.into(), self.uid.clone().into());
        client
            .send(Method::PATCH, &format!("/api/v1/nodes/{id}?fieldManager={manager}"), &fields)
            .await
            .map(drop)
    }
}

/// Evicts the pods that can move, as their PodDisruptionBudgets allow. Says what is still there.
async fn evict(client: &Client, id: &str) -> Result<Option<String>, Error> {
    let pods =
        client.get(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{id}")).await?.unwrap_or_default();
    let stays = |pod: &&Value| {
        let is_daemon =
            items(pod, "/metadata/ownerReferences").iter().any(|owner| owner["kind"] == "DaemonSet");
        is_daemon || ["Succeeded", "Failed"].contains(&text(pod, "/status/phase"))
    };
    let mut left = None;
    for pod in items(&pods, "/items").iter().filter(|pod| !stays(pod)) {
        let [namespace, name] = ["/metadata/namespace", "/metadata/name"].map(|at| text(pod, at));
        left.get_or_insert_with(|| "its pods are stopping".into());
        if pod["metadata"]["deletionTimestamp"].is_null() {
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", escaped(namespace), escaped(name));
            match client.send(Method::POST, &path, &eviction).await {
                Err(Error::Refused(404, _)) | Ok(_) => {}
                Err(Error::Refused(429, _)) => {
                    left = Some(format!("a PodDisruptionBudget holds the pod {namespace}/{name}"))
                }
                Err(Error::Refused(_, why)) => {
                    left = Some(format!("the pod {namespace}/{name} stays: {why}"))
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(left)
}

async fn reconcile_one(
    curator: &Curator,
    client: &Client,
    record: &NodeRecord,
    node: Option<&Node>,
    settings: &Settings,
) -> Result<()> {
    let (id, mut collisions, mut left) = (&record.id, Vec::new(), None);
    if let Some(node) = node {
        if node.cordoned_by_us != record.drain.is_some() {
            let fields =
                if record.drain.is_some() { json!({"spec": {"unschedulable": true}}) } else { json!({}) };
            node.apply(client, id, DRAIN_MANAGER, fields).await?;
        }
        let labels;
        (labels, collisions) = node.share(record, settings);
        if !labels.keys().eq(&node.ours)
            || labels.iter().any(|(key, value)| node.labels.get(key) != Some(value))
        {
            node.apply(client, id, LABELS_MANAGER, json!({"metadata": {"labels": labels}})).await?;
        }
        if record.drain.is_some_and(|drain| !drain.done) {
            left = evict(client, id).await?;
        }
    }
    let decide = |records: &Records| {
        let Some(old) = records.nodes.get(id).filter(|now| now.drain == record.drain) else {
            return Ok(Change::default());
        };
        let drain_waits_for = left.clone().unwrap_or_default();
        let mut new = NodeRecord { label_collisions: collisions.clone(), drain_waits_for, ..(**old).clone() };
        if let Some(report) = node.and_then(|node| node.volumes.as_ref()) {
            new.volumes =
                report.held.values().take(MAX_VOLUMES).map(|it| printable(&it.claim).into_owned()).collect();
        }
        let mut event =
            collisions.iter().find(|it| !old.label_collisions.contains(it)).map(|it| format!("{id}: {it}"));
        if let Some(drain) = new.drain.as_mut().filter(|drain| !drain.done && left.is_none()) {
            (drain.done, event) = (true, Some(format!("{id} is drained")));
            new.drain.take_if(|drain| drain.leaving);
        }
        Ok(if new == **old {
            Change::default()
        } else {
            Change { edits: vec![Edit::Node(new.into())], event }
        })
    };
    if !decide(&curator.store().current().map_err(plain)?.records).map_err(plain)?.edits.is_empty() {
        curator.store().change(WHO, decide).await.map_err(plain)?;
    }
    Ok(())
}

/// The mirror may be a moment old, so a refusal is only noted: the change that explains it starts another round.
fn pass_over_refusal(id: &str, result: Result<()>) -> Result<()> {
    match result {
        Err(error) if matches!(error.downcast_ref(), Some(Error::Refused(..))) => {
            log::debug!("{id}: {error}");
            Ok(())
        }
        result => result,
    }
}

pub async fn reconcile(curator: &Curator, client: &Client, mirror: &Mirror<Node>) -> Result<()> {
    let (mut mirrored, mut opens) = (mirror.subscribe(), curator.store().open.subscribe());
    loop {
        let nodes = snapshot(&mut mirrored).await;
        opens.mark_unchanged();
        // Read after the Nodes, so a kubelet that has made its Node is known to be a worker's.
        let records = curator.store().latest().await.map_err(plain)?.records;
        for record in records.nodes.values().filter(|record| is_worker(record)) {
            let node = nodes.get(&global(&record.id));
            pass_over_refusal(
                &record.id,
                reconcile_one(curator, client, record, node, &records.kubernetes).await,
            )?;
        }
        for ((_, id), node) in nodes.iter().filter(|((_, name), _)| begins_id(name)) {
            if records.nodes.get(id).map_or(records.deleted.contains(id), |record| !is_worker(record)) {
                let only_this = json!({"preconditions": {"uid": node.uid}});
                let deleted = client.send(Method::DELETE, &format!("/api/v1/nodes/{id}"), &only_this).await;
                pass_over_refusal(id, deleted.map(drop).map_err(Into::into))?;
            }
        }
        let is_draining = records.nodes.values().any(|record| record.drain.is_some_and(|drain| !drain.done));
        sleep(PAUSE).await;
        tokio::select! {
            changed = mirrored.changed() => changed?,
            changed = opens.changed() => changed?,
            () = sleep(if is_draining { DRAIN_POLL } else { 15 * DRAIN_POLL }) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_ours_only_if_no_one_else_had_it() {
        let settings = Settings::stored(&[("kubernetes.label_patterns".into(), "ra*".into())].into());
        let labels =
            [("rack", "new"), ("private", "x")].map(|(key, value)| (key.into(), value.into())).into();
        let record = NodeRecord { labels, ..NodeRecord::default() };
        for (found, managers, is_ours, collides) in [
            (None, &[][..], true, false),
            (Some("old"), &[LABELS_MANAGER], true, false),
            (Some("new"), &[LABELS_MANAGER, "kubectl"], true, false),
            (Some("new"), &["kubectl"], false, false),
            (Some("old"), &["kubectl"], false, true),
            (Some("old"), &[], false, true),
            (Some("old"), &[LABELS_MANAGER, "kubectl"], false, true),
        ] {
            let fields = json!({"f:metadata": {"f:labels": {".": {}, "f:rack": {}}}});
            let managed: Vec<_> =
                managers.iter().map(|name| json!({"manager": name, "fieldsV1": fields})).collect();
            let labels = found.map(|value| json!({"rack": value}));
            let node = Node::of(&json!({"metadata": {"labels": labels, "managedFields": managed}}));
            let (share, collisions) = node.share(&record, &settings);
            assert_eq!(
                (share.len(), collisions.len()),
                (is_ours.into(), collides.into()),
                "{found:?} {managers:?}"
            );
        }
    }
}
