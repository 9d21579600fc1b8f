//! Joins an [`Agent`] to the node that it runs on: init's status goes in; names, clean-ups and answers come out.

pub mod beacon;
mod clock;
pub mod service;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::v1::{Names, Report};
use ashlar_cluster::agent::control_plane::ETCD_FOLDER;
use ashlar_cluster::agent::{Agent, DISK_LIMIT, directory, relay};
use ashlar_cluster::etcd;
use ashlar_daemon::task;
use ashlar_formats::cluster::CONSENSUS_MEMBER;
use ashlar_formats::control::{Power, Request};
use ashlar_formats::kubernetes::GVISOR_LAYER;
use ashlar_formats::node_config::{ConfigRequest, NodeConfig};
use ashlar_formats::secret::{SecretRequest, Value};
use ashlar_formats::status::Status;
use ashlar_formats::storage::StorageRequest;
use ashlar_formats::update::{Contact, UpdateRequest};
use ashlar_kubernetes::tunnel_key;
use tokio::time::timeout;

use crate::Node;
use crate::init::PROMPTLY;

const FILE: &str = "/var/lib/ashlar/cluster";
const MAX_PROBLEMS: usize = 8;
const PROBLEM_LENGTH: usize = 300;

fn report(node: &Node, status: &Status, config: &NodeConfig) -> Report {
    let in_subnet = |address: &&IpAddr| config.cluster.subnet.is_none_or(|subnet| subnet.contains(*address));
    // Etcd counts on a member to remember its votes.
    let can_run = |role: &&String| *role != CONSENSUS_MEMBER || !status.storage.in_memory;
    let problems = status.failures.values().take(MAX_PROBLEMS);
    Report {
        hostname: status.network.hostname.clone(),
        address: status.network.addresses.iter().find(in_subnet).map(ToString::to_string).unwrap_or_default(),
        image: node.image.name.clone(),
        version: node.image.version.clone(),
        available_roles: node.image.roles.keys().filter(can_run).cloned().collect(),
        roles: status.roles.clone(),
        ready: status.ready,
        problems: problems
            .map(|problem| problem[..problem.floor_char_boundary(PROBLEM_LENGTH)].into())
            .collect(),
        kubernetes: node.image.kubernetes.clone().unwrap_or_default(),
        disks: Some(Names { names: config.disks.iter().map(|disk| disk.name.clone()).collect() }),
        wiped: false,
        etcd: node.image.etcd.clone(),
        tries_settings: true,
        verdict: None,
        has_gvisor: node.has_layer(GVISOR_LAYER),
        tunnel_key: (node.secret.borrow().as_ref())
            .map(|key| tunnel_key(key).verifying_key().to_montgomery().to_bytes().into())
            .unwrap_or_default(),
    }
}

/// Starts the agent once /var is open, then keeps it told of the node.
pub async fn run(node: Arc<Node>) -> Result<()> {
    let key =
        node.secret.subscribe().wait_for(Option::is_some).await?.clone().context("the node has no key")?;
    let mut statuses = node.init.follow::<Status>(Request::Status { follow: true }).await?;
    let mut configs = node.init.follow::<NodeConfig>(Request::WatchConfig).await?;
    let (mut status, mut config) = (statuses.expect().await?, configs.expect().await?);
    let running = node.agent();
    let agent = match running {
        Some(agent) => agent,
        None => {
            let agent =
                Agent::open(key, node.host.path(FILE), config.clone(), report(&node, &status, &config))
                    .await?;

            agent.bootstrap_spent.send_replace(status.config.bootstrap_spent);
            agent.start();
            node.agent.send_replace(Some(agent.clone()));
            task::supervise("names", (node.clone(), agent.clone()), publish_names);
            task::supervise("secrets", (node.clone(), agent.clone()), publish_secrets);
            task::supervise("clean-up", (node.clone(), agent.clone()), clean_up);
            task::supervise("presence", (node.clone(), agent.clone()), publish_presence);
            task::supervise("time", (node.clone(), agent.clone()), clock::run);
            task::supervise("relay", (agent.clone(), node.own_api()), relay::run);
            task::supervise("beacon", (node.clone(), agent.clone()), beacon::save);
            task::supervise("revocations", (node.clone(), agent.clone()), crate::gate::share);
            task::supervise("ticket", (node.clone(), agent.clone()), erase_ticket);
            task::supervise("bootstrap", (node.clone(), agent.clone()), spend_bootstrap);
            task::supervise("standing", (node.clone(), agent.clone()), publish_problems);
            agent
        }
    };
    loop {
        let Report { wiped, verdict, .. } = agent.report.borrow().clone();
        let now = Report { wiped, verdict, ..report(&node, &status, &config) };
        let is_spent = status.config.bootstrap_spent;
        agent.bootstrap_spent.send_if_modified(|known| std::mem::replace(known, is_spent) != is_spent);
        agent.report.send_if_modified(|known| std::mem::replace(known, now.clone()) != now);
        agent.config.send_if_modified(|known| std::mem::replace(known, config.clone()) != config);
        tokio::select! {
            next = statuses.expect() => status = next?,
            next = configs.expect() => config = next?,
        }
    }
}

async fn publish_names((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    let (mut changes, mut reports, mut published) =
        (agent.saved.subscribe(), agent.report.subscribe(), Vec::new());
    loop {
        let saved = agent.membership().await;
        let hosts = directory::hosts(&saved, (&agent.id, &reports.borrow_and_update().address));
        if hosts != published {
            node.init.call::<()>(Request::Hosts(hosts.clone()), PROMPTLY).await?;
            published = hosts;
        }
        tokio::select! {
            changed = changes.changed() => changed?,
            changed = reports.changed() => changed?,
        }
    }
}

async fn publish_secrets((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    let (mut changes, mut published) = (agent.saved.subscribe(), None);
    loop {
        changes.mark_unchanged();
        let assignment = agent.membership().await.assignment.clone().unwrap_or_default();
        let secrets: BTreeMap<_, _> =
            assignment.secrets.into_iter().map(|(name, bytes)| (name, Value(bytes))).collect();
        if published.as_ref() != Some(&secrets) {
            node.init
                .call::<()>(Request::Secret(SecretRequest::FromCluster(secrets.clone())), PROMPTLY)
                .await?;
            published = Some(secrets);
        }
        changes.changed().await?;
    }
}

/// A new version is kept only if it finds the cluster again.
async fn publish_presence((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    loop {
        let is_up = agent.is_connected();
        node.init.call::<()>(Request::Update(UpdateRequest::InCluster(is_up)), PROMPTLY).await?;
        // A lone member reaches its own curator whatever has become of its network.
        if is_up
            && directory::curators(&*agent.membership().await).iter().any(|curator| curator.id != agent.id)
        {
            node.init.call::<()>(Request::Update(UpdateRequest::Reached(Contact::Cluster)), PROMPTLY).await?;
        }
        agent.connection_changed_from(is_up).await;
    }
}

async fn publish_problems((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    agent.report_problems(|problem| async { Ok(node.init.report("cluster", problem).await?) }).await
}

/// A config outlives a reset, after which it would found a second cluster.
async fn spend_bootstrap((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    agent.membership().await;
    let (mut configs, mut spent) = (agent.config.subscribe(), agent.bootstrap_spent.subscribe());
    loop {
        let is_due = configs.borrow_and_update().cluster.bootstrap.is_some() & !*spent.borrow_and_update();
        if is_due {
            node.init.call::<()>(Request::Config(ConfigRequest::SpendBootstrap), DISK_LIMIT * 2).await?;
        }
        tokio::select! {
            changed = configs.changed() => changed?,
            changed = spent.changed() => changed?,
        }
    }
}

/// A member gets back in by its key, so its ticket is of use only to someone who steals the disk.
async fn erase_ticket((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    agent.connection_changed_from(false).await;
    agent.config.subscribe().wait_for(|config| config.cluster.join.is_some()).await?;
    Ok(node.init.call::<()>(Request::Config(ConfigRequest::EraseTicket), DISK_LIMIT * 2).await?)
}

/// Destroys what the cluster says is no longer the node's. It acts only on a curator's word in this run.
async fn clean_up((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    agent.heard_from_curator().await;
    let mut changes = agent.saved.subscribe();
    loop {
        changes.mark_unchanged();
        let saved = agent.membership().await;
        let assignment = saved.assignment.clone().unwrap_or_default();
        if assignment.wipe {
            log::warn!("the cluster has decommissioned this node; destroying its state and powering off");
            let reset =
                Request::Storage(StorageRequest::Reset { disks: assignment.wipe_disks, then: Power::Off });
            node.init.call::<String>(reset, Duration::from_secs(600)).await?;
            agent.report.send_modify(|report| report.wiped = true);
            return Ok(());
        }
        if assignment.seat.is_none() && node.init.status().await?.services.contains_key(etcd::SERVICE) {
            // It is being stopped.
            let _ = timeout(Duration::from_millis(500), changes.changed()).await;
            continue;
        }
        agent.delete_old_etcd_data(node.host.path(ETCD_FOLDER), saved).await?;
        changes.changed().await?;
    }
}
