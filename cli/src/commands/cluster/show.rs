//! Nodes and events, as tables and as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use ashlar_api::access::date;
use ashlar_api::v1::{EventQuery, NodeEntry, NodeRecord, NodeState};
use ashlar_client::{Cluster, Selector};
use ashlar_formats::cluster::CONSENSUS_MEMBER;
use ashlar_formats::signed::PublicKey;
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::commands::node::terminal;

#[derive(clap::Args)]
pub struct Nodes {
    /// Only nodes with such labels: KEY=VALUE, KEY!=VALUE, KEY or !KEY, with commas between
    #[arg(long, short = 'l', value_name = "LABELS")]
    selector: Vec<Selector>,
    /// Print the list again whenever it changes; with --json, one line each time
    #[arg(long, short)]
    watch: bool,
}

/// Scripts read this, so fields are only ever added.
#[derive(PartialEq, Serialize)]
struct Shown {
    id: String,
    hostname: String,
    address: String,
    state: &'static str,
    /// Its heartbeats are heard.
    healthy: bool,
    /// By its last report: every service of its roles is healthy.
    ready: bool,
    /// It was decommissioned, and has said that it destroyed its state.
    wiped: bool,
    roles: Vec<String>,
    running_roles: Vec<String>,
    available_roles: Vec<String>,
    labels: BTreeMap<String, String>,
    /// The claims of the local volumes that it holds for Kubernetes.
    volumes: Vec<String>,
    /// "leader", "voter", "learner", or "waiting" for a seat.
    consensus: Option<&'static str>,
    image: String,
    version: String,
    fingerprint: String,
    problems: Vec<String>,
    ticket: String,
    registered: String,
}

pub fn fingerprint(node: &NodeRecord) -> String {
    node.key[..].try_into().map(|key| PublicKey(key).fingerprint()).unwrap_or_default()
}

impl From<&NodeEntry> for Shown {
    fn from(entry: &NodeEntry) -> Self {
        let node = entry.record.clone().unwrap_or_default();
        let report = node.report.clone().unwrap_or_default();
        let draining = node.drain.filter(|_| !node.drain_waits_for.is_empty());
        let draining = draining.map(|_| format!("it is being drained, and {}", node.drain_waits_for));
        Self {
            state: match node.state() {
                NodeState::New => "new",
                NodeState::Approved => "approved",
                NodeState::Up => "up",
                NodeState::Decommissioned => "decommissioned",
            },
            consensus: match &node.seat {
                Some(_) if entry.leader => Some("leader"),
                Some(seat) => Some(if seat.voter { "voter" } else { "learner" }),
                None => node.roles.iter().any(|role| role == CONSENSUS_MEMBER).then_some("waiting"),
            },
            fingerprint: fingerprint(&node),
            id: node.id,
            hostname: report.hostname,
            address: report.address,
            healthy: entry.healthy,
            ready: entry.healthy && report.ready,
            wiped: report.wiped,
            roles: node.roles,
            running_roles: report.roles,
            available_roles: report.available_roles,
            labels: node.labels,
            volumes: node.volumes,
            image: report.image,
            version: report.version,
            problems: [report.problems, node.label_collisions, Vec::from_iter(draining)].concat(),
            ticket: node.ticket,
            registered: date(node.registered),
        }
    }
}

impl Shown {
    fn health(&self) -> &'static str {
        match (self.healthy, self.ready) {
            _ if self.wiped => "wiped",
            _ if self.state == "decommissioned" => "not wiped",
            (true, true) => "ready",
            (true, false) => "not ready",
            (false, _) => "unreachable",
        }
    }
}

pub fn list(names: &[String]) -> String {
    names.join(",")
}

pub fn labels(labels: &BTreeMap<String, String>) -> String {
    list(&labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>())
}

pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let filled = rows.map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { cell }));
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(filled).collect();
    terminal::columns(&rows).iter().try_for_each(|line| terminal::line(line))
}

impl Nodes {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let mut printed = None;
        loop {
            let mut nodes: Vec<Shown> = cluster.nodes().await?.iter().map(Shown::from).collect();
            nodes.retain(|node| self.selector.iter().all(|selector| selector.matches(&node.labels)));
            nodes.sort_by(|a, b| (a.hostname.len(), &a.hostname).cmp(&(b.hostname.len(), &b.hostname)));
            if printed.as_ref() != Some(&nodes) {
                self.print(context, &nodes)?;
                printed = Some(nodes);
            }
            if !self.watch {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn print(&self, context: &Context, nodes: &[Shown]) -> Result<()> {
        let row = |node: &Shown| {
            let (roles, labels) = (list(&node.roles), labels(&node.labels));
            let consensus = node.consensus.unwrap_or_default();
            [
                &*node.id,
                &node.hostname,
                &node.address,
                node.state,
                node.health(),
                &node.version,
                consensus,
                &roles,
                &labels,
            ]
            .map(String::from)
        };
        match (context.json, self.watch) {
            (true, true) => terminal::json_text(&serde_json::to_string(nodes)?),
            (true, false) => terminal::json(&nodes),
            (false, again) => {
                table(
                    ["ID", "HOSTNAME", "ADDRESS", "STATE", "HEALTH", "VERSION", "ETCD", "ROLES", "LABELS"],
                    nodes.iter().map(row),
                )?;
                if again { terminal::line("") } else { Ok(()) }
            }
        }
    }
}

pub fn describe(context: &Context, entry: &NodeEntry) -> Result<()> {
    let node = Shown::from(entry);
    if context.json {
        return terminal::json(&node);
    }
    let heard = entry.heard_ms_ago.map(|ms| format!("; last heard {}s ago", ms / 1000)).unwrap_or_default();
    let rows = [
        ("Fingerprint", node.fingerprint.clone()),
        ("Host name", node.hostname.clone()),
        ("Address", node.address.clone()),
        ("State", node.state.into()),
        ("Health", format!("{}{heard}", node.health())),
        ("Image", format!("{} {}", node.image, node.version)),
        ("Roles", list(&node.roles)),
        ("Running", list(&node.running_roles)),
        ("Can run", list(&node.available_roles)),
        ("Etcd", node.consensus.unwrap_or_default().into()),
        ("Labels", labels(&node.labels)),
        ("Registered", node.registered.clone()),
        ("Ticket", node.ticket.clone()),
    ];
    let problems = node.problems.iter().map(|problem| ("Problem", problem.clone()));
    let volumes = node.volumes.iter().map(|claim| ("Volume", claim.clone()));
    table(
        ["Node", &node.id],
        rows.into_iter().chain(volumes).chain(problems).map(|(name, value)| [name.into(), value]),
    )
}

pub async fn events(context: &Context, mut cluster: Cluster, count: u32) -> Result<()> {
    let events =
        cluster.call(async |mut client| client.list_events(EventQuery { count }).await).await?.events;
    if context.json {
        let shown = events.iter().map(|event| json!({ "number": event.number, "time": date(event.time), "who": event.who, "what": event.what }));
        return terminal::json(&shown.collect::<Vec<_>>());
    }
    table(["TIME", "WHO", "WHAT"], events.into_iter().map(|event| [date(event.time), event.who, event.what]))
}
