//! A cluster's records, as one curator has last seen them, and their keys in etcd.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use ashlar_api::prost::Message;
use ashlar_api::v1::{
    self, Bundle, BundleStatus, Directory, Entry, Head, KubeconfigRecord, Lease, NodeRecord, NodeState,
    SecretRecord, Ticket, Trial, Turn,
};
use ashlar_formats::cluster::{KUBERNETES_CONTROLLER, Settings, begins_id};
use ashlar_formats::kubernetes;
use ashlar_formats::network::is_hostname;
use ashlar_formats::revocation::Revocations;
use sha2::{Digest, Sha256};

use super::rules::{has_role, is_voter};

pub const FORMAT: u32 = 1;
/// Every record is below this, and is held in memory. Events, which are not, are beside it.
pub const PREFIX: &str = "/ashlar/records/";
pub const HEAD: &str = "/ashlar/records/head";

#[derive(Clone, Default)]
pub struct Records {
    /// When the head last changed, and with it anything else. 0 before the cluster is founded.
    pub revision: i64,
    pub events: u64,
    pub settings: Settings,
    pub kubernetes: Arc<kubernetes::Settings>,
    pub bundles: BTreeMap<String, Arc<Bundle>>,
    pub bundle_statuses: BTreeMap<String, Arc<BundleStatus>>,
    pub nodes: BTreeMap<String, Arc<NodeRecord>>,
    pub tickets: BTreeMap<String, Ticket>,
    /// Ids that may never register again.
    pub deleted: BTreeSet<String>,
    /// The numbers of the restores that have been taken into the records.
    pub restores: BTreeSet<u64>,
    /// The ids of the last requests that changed anything.
    pub requests: Vec<u64>,
    pub lease: Option<Lease>,
    pub kubeconfigs: BTreeMap<String, KubeconfigRecord>,
    pub secrets: Arc<BTreeMap<String, SecretRecord>>,
    pub revocations: Arc<Revocations>,
    pub turn: Option<Turn>,
    /// The last change of Kubernetes's settings, while it is on trial or if it was undone.
    pub trial: Option<Arc<Trial>>,
    /// The first release put the cluster's keys in etcd.
    pub holds_keys: bool,
    curators: OnceLock<Vec<Entry>>,
    directory: OnceLock<Arc<Directory>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Node(Box<NodeRecord>),
    DeleteNode(String),
    Ticket(Ticket),
    DropTicket(String),
    Settings(Settings),
    Kubernetes(Box<kubernetes::Settings>),
    Bundle(Bundle),
    BundleStatus(BundleStatus),
    DropBundle(String),
    Restored(u64),
    Lease(Option<Lease>),
    Kubeconfig(KubeconfigRecord),
    DropKubeconfig(String),
    Secret(SecretRecord),
    DropSecret(String),
    DropKeys,
    /// A certificate's name, and the signed document.
    Revocation(String, String),
    Turn(Option<Turn>),
    Trial(Option<Trial>),
}

/// Edits that are made together or not at all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    pub edits: Vec<Edit>,
    /// What to put in the cluster's history.
    pub event: Option<String>,
}

impl Change {
    pub fn of(edit: Edit, event: String) -> Self {
        Self { edits: vec![edit], event: Some(event) }
    }

    pub fn node(node: NodeRecord, event: String) -> Self {
        Self::of(Edit::Node(node.into()), event)
    }
}

impl Edit {
    /// Keys, and their new values. None deletes.
    pub fn writes(&self) -> Vec<(String, Option<Vec<u8>>)> {
        let at = |kind: &str, name: &str, value| (format!("{PREFIX}{kind}/{name}"), value);
        match self {
            Self::Node(node) => vec![at("nodes", &node.id, Some(node.encode_to_vec()))],
            Self::DeleteNode(id) => vec![at("nodes", id, None), at("deleted", id, Some(Vec::new()))],
            Self::Ticket(ticket) => vec![at("tickets", &ticket.id, Some(ticket.encode_to_vec()))],
            Self::DropTicket(id) => vec![at("tickets", id, None)],
            Self::Settings(settings) => vec![at(
                "cluster",
                "settings",
                Some(v1::Settings { values: settings.values(), trial: None }.encode_to_vec()),
            )],
            Self::Kubernetes(settings) => {
                vec![at(
                    "cluster",
                    "kubernetes",
                    Some(v1::Settings { values: settings.given(true), trial: None }.encode_to_vec()),
                )]
            }
            Self::Bundle(bundle) => vec![at("bundles", &bundle.name, Some(bundle.encode_to_vec()))],
            Self::BundleStatus(status) => {
                vec![at("bundle-statuses", &status.name, Some(status.encode_to_vec()))]
            }
            Self::DropBundle(name) => vec![at("bundles", name, None), at("bundle-statuses", name, None)],
            Self::Restored(number) => vec![at("restores", &number.to_string(), Some(Vec::new()))],
            Self::Lease(lease) => vec![at("cluster", "lease", lease.as_ref().map(Lease::encode_to_vec))],
            Self::Kubeconfig(record) => vec![at("kubeconfigs", &record.id, Some(record.encode_to_vec()))],
            Self::DropKubeconfig(id) => vec![at("kubeconfigs", id, None)],
            Self::Secret(record) => vec![at("secrets", &record.name, Some(record.encode_to_vec()))],
            Self::DropSecret(name) => vec![at("secrets", name, None)],
            Self::Revocation(name, signed) => vec![at("revocations", name, Some(signed.clone().into()))],
            Self::Turn(turn) => vec![at("cluster", "turn", turn.as_ref().map(Turn::encode_to_vec))],
            Self::Trial(trial) => vec![at("cluster", "trial", trial.as_ref().map(Trial::encode_to_vec))],
            Self::DropKeys => vec![at("cluster", "charter", None)],
        }
    }
}

pub fn address_of(node: &NodeRecord) -> &str {
    node.report.as_ref().map_or("", |report| &report.address)
}

pub fn hostname_of(node: &NodeRecord) -> &str {
    node.report.as_ref().map_or("", |report| &report.hostname)
}

impl Records {
    /// Takes in one key of etcd. Kinds of record from a newer version are passed over.
    pub fn take(&mut self, key: &str, value: Option<&[u8]>, revision: i64) -> Result<()> {
        (self.curators, self.directory) = Default::default();
        let key = key.strip_prefix(PREFIX).unwrap_or_default();
        match (key.split_once('/').unwrap_or((key, "")), value) {
            (("head", ""), Some(value)) => {
                let Head { format, events, requests } = Head::decode(value)?;
                ensure!(format == FORMAT, "the cluster's records are in format {format}; update this node");
                (self.revision, self.events, self.requests) = (revision, events, requests);
            }
            (("nodes", id), Some(value)) => {
                drop(self.nodes.insert(id.into(), NodeRecord::decode(value)?.into()))
            }
            (("nodes", id), None) => drop(self.nodes.remove(id)),
            (("tickets", id), Some(value)) => drop(self.tickets.insert(id.into(), Ticket::decode(value)?)),
            (("tickets", id), None) => drop(self.tickets.remove(id)),
            (("deleted", id), Some(_)) => drop(self.deleted.insert(id.into())),
            (("cluster", "settings"), Some(value)) => {
                self.settings = Settings::stored(&v1::Settings::decode(value)?.values)
            }
            (("cluster", "kubernetes"), Some(value)) => {
                self.kubernetes = kubernetes::Settings::stored(&v1::Settings::decode(value)?.values).into()
            }
            (("bundles", name), Some(value)) => {
                drop(self.bundles.insert(name.into(), Bundle::decode(value)?.into()))
            }
            (("bundles", name), None) => drop(self.bundles.remove(name)),
            (("bundle-statuses", name), Some(value)) => {
                drop(self.bundle_statuses.insert(name.into(), BundleStatus::decode(value)?.into()))
            }
            (("bundle-statuses", name), None) => drop(self.bundle_statuses.remove(name)),
            (("cluster", "lease"), value) => self.lease = value.map(Lease::decode).transpose()?,
            (("cluster", "turn"), value) => self.turn = value.map(Turn::decode).transpose()?,
            (("cluster", "trial"), value) => self.trial = value.map(Trial::decode).transpose()?.map(Arc::new),
            (("revocations", name), Some(value)) => {
                drop(Arc::make_mut(&mut self.revocations).insert(name.into(), str::from_utf8(value)?.into()))
            }
            (("cluster", "charter"), value) => self.holds_keys = value.is_some(),
            (("kubeconfigs", id), Some(value)) => {
                drop(self.kubeconfigs.insert(id.into(), KubeconfigRecord::decode(value)?))
            }
            (("kubeconfigs", id), None) => drop(self.kubeconfigs.remove(id)),
            (("secrets", name), Some(value)) => {
                drop(Arc::make_mut(&mut self.secrets).insert(name.into(), SecretRecord::decode(value)?))
            }
            (("secrets", name), None) => drop(Arc::make_mut(&mut self.secrets).remove(name)),
            (("restores", number), Some(_)) => self.restores.extend(number.parse::<u64>()),
            _ => {}
        }
        Ok(())
    }

    /// Every node with a seat in etcd, learners too.
    pub fn curators(&self) -> &[Entry] {
        self.curators.get_or_init(|| {
            let seated = self.nodes.values().filter(|node| node.seat.is_some());
            seated
                .map(|node| Entry {
                    id: node.id.clone(),
                    address: address_of(node).into(),
                    ..Entry::default()
                })
                .collect()
        })
    }

    /// A host name is a node's own word, so it is passed on only where it can stand for nothing else.
    pub fn directory(&self) -> &Arc<Directory> {
        self.directory.get_or_init(|| {
            let listed = || {
                self.nodes
                    .values()
                    .filter(|node| node.state() == NodeState::Up && !address_of(node).is_empty())
            };
            let mut claims = BTreeMap::new();
            listed().for_each(|node| *claims.entry(hostname_of(node).to_ascii_lowercase()).or_insert(0) += 1);
            // WireGuard keeps one peer for each key, so a copy of another's key must not take its place.
            let mut tunnels = BTreeMap::new();
            for node in listed().filter(|node| node.pod_subnet != 0) {
                let claim = (node.registered, &node.id);
                let first =
                    tunnels.entry(node.report.as_ref().map(|report| &report.tunnel_key)).or_insert(claim);
                *first = claim.min(*first);
            }
            let entry = |node: &Arc<NodeRecord>| {
                let tunnel_key = node.report.as_ref().map(|report| &report.tunnel_key);
                let has_tunnel = tunnels.get(&tunnel_key).is_some_and(|(_, id)| **id == node.id);
                let name = hostname_of(node).to_ascii_lowercase();
                let is_own = claims[&name] == 1
                    && is_hostname(&name)
                    && !name.contains('.')
                    && name != "localhost"
                    && !begins_id(&name);
                Entry {
                    id: node.id.clone(),
                    address: address_of(node).into(),
                    hostname: if is_own { name } else { String::new() },
                    controller: is_voter(node) && has_role(node, KUBERNETES_CONTROLLER),
                    serves_policies: has_role(node, KUBERNETES_CONTROLLER)
                        && node.report.as_ref().is_some_and(|report| report.tries_settings),
                    pod_subnet: node.pod_subnet,
                    tunnel_key: tunnel_key.filter(|_| has_tunnel).cloned().unwrap_or_default(),
                }
            };
            let mut directory = Directory { entries: listed().map(entry).collect(), digest: Vec::new() };
            directory.digest = Sha256::digest(directory.encode_to_vec())[..16].into();
            Arc::new(directory)
        })
    }

    #[cfg(test)]
    pub fn apply(&mut self, change: &Change) {
        for (key, value) in change.edits.iter().flat_map(Edit::writes) {
            self.take(&key, value.as_deref(), 1).unwrap();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_cannot_take_another_machines_name() {
        let mut records = Records::default();
        for (n, hostname) in
            ["web", "db", "DB", "example.org", "localhost", "node-0123456789abcdef"].into_iter().enumerate()
        {
            let report = Some(v1::Report {
                hostname: hostname.into(),
                address: "10.0.0.1".into(),
                ..Default::default()
            });
            let node =
                NodeRecord { id: n.to_string(), state: NodeState::Up.into(), report, ..Default::default() };
            records.apply(&Change::node(node, String::new()));
        }
        let names: Vec<_> = records.directory().entries.iter().map(|entry| &*entry.hostname).collect();
        assert_eq!(names, ["web", "", "", "", "", ""]);
    }
}
