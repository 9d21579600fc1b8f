//! Joins an [`Agent`] to the node that it runs on: init's status goes in; names, clean-ups and answers come out.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::tonic::{self, Response};
use ashlar_api::v1::member_server::Member;
use ashlar_api::v1::{self, Directory, MemberInfo, Nothing, Report};
use ashlar_formats::cluster::CONSENSUS_MEMBER;
use ashlar_formats::control::{Power, Request};
use ashlar_formats::node_config::{ConfigRequest, NodeConfig};
use ashlar_formats::status::Status;
use ashlar_formats::storage::StorageRequest;
use ashlar_formats::update::UpdateRequest;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::consensus::{ETCD, ETCD_FOLDER, delete_old_data};
use super::{Agent, DISK_LIMIT, directory, restore, set_log_level};
use crate::init::PROMPTLY;
use crate::kubernetes::network::tunnel_key;
use crate::{Node, parts};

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
    let running = node.agent.borrow().clone();
    let agent = match running {
        Some(agent) => agent,
        None => {
            let agent =
                Agent::open(key, node.host.path(FILE), config.clone(), report(&node, &status, &config))
                    .await?;
            set_log_level(agent.settings());
            agent.start();
            node.agent.send_replace(Some(agent.clone()));
            parts::keep("names", (node.clone(), agent.clone()), publish_names);
            parts::keep("clean-up", (node.clone(), agent.clone()), clean_up);
            parts::keep("presence", (node.clone(), agent.clone()), publish_presence);
            parts::keep("ticket", (node.clone(), agent.clone()), erase_ticket);
            agent
        }
    };
    loop {
        let now = report(&node, &status, &config);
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

/// A new version is kept only if it finds the cluster again.
async fn publish_presence((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    loop {
        let is_up = agent.link.is_up();
        node.init.call::<()>(Request::Update(UpdateRequest::InCluster(is_up)), PROMPTLY).await?;
        agent.link.changed_from(is_up).await;
    }
}

/// A member gets back in by its key, so its ticket is of use only to someone who steals the disk.
async fn erase_ticket((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    agent.membership().await;
    agent.config.subscribe().wait_for(|config| config.cluster.join.is_some()).await?;
    Ok(node.init.call::<()>(Request::Config(ConfigRequest::EraseTicket), DISK_LIMIT * 2).await?)
}

/// Destroys what the cluster says is no longer the node's. It acts only on a curator's word in this run.
async fn clean_up((node, agent): (Arc<Node>, Arc<Agent>)) -> Result<()> {
    agent.heard.subscribe().wait_for(|heard| *heard).await?;
    let mut changes = agent.saved.subscribe();
    loop {
        changes.mark_unchanged();
        let assignment = agent.membership().await.assignment.clone().unwrap_or_default();
        if assignment.wipe {
            log::warn!("the cluster has decommissioned this node; destroying its state and powering off");
            let reset = Request::Storage(StorageRequest::Reset { disks: false, then: Power::Off });
            return Ok(node.init.call::<String>(reset, Duration::from_secs(600)).await.map(drop)?);
        }
        if assignment.seat.is_none() && node.init.status().await?.services.contains_key(ETCD) {
            // It is being stopped.
            let _ = timeout(Duration::from_millis(500), changes.changed()).await;
            continue;
        }
        // Held so that no new seat can come, and its etcd start, between the look and the deleting.
        let unchanged = agent.saving.lock().await;
        if !changes.has_changed()? {
            let folder = node.host.path(ETCD_FOLDER);
            let delete = spawn_blocking(move || delete_old_data(&folder, assignment.seat.as_ref()));
            if timeout(DISK_LIMIT, delete).await??.context("cannot delete etcd's data")? {
                log::info!("deleted the data of a seat in etcd that this node no longer has");
            }
        }
        drop(unchanged);
        changes.changed().await?;
    }
}

/// What the node's own API says of its cluster.
pub struct Service(pub Arc<Node>);

fn answer(result: Result<()>) -> Result<Response<Nothing>, tonic::Status> {
    result
        .map(|()| Response::new(Nothing {}))
        .map_err(|error| tonic::Status::failed_precondition(format!("{error:#}")))
}

impl Service {
    fn agent(&self) -> Result<Arc<Agent>, tonic::Status> {
        let agent = self.0.agent.borrow().clone();
        agent.ok_or_else(|| {
            tonic::Status::failed_precondition("its image has no cluster layer, or its storage is not open")
        })
    }

    fn member(&self) -> Result<(Arc<Agent>, Arc<v1::SavedMembership>), tonic::Status> {
        let agent = self.0.agent.borrow().clone();
        let member = agent.and_then(|agent| Some((agent.clone(), agent.saved.borrow().clone()?)));
        member.ok_or_else(|| {
            tonic::Status::failed_precondition("it is not in a cluster, or its storage is not open")
        })
    }
}

#[tonic::async_trait]
impl Member for Service {
    async fn get_membership(
        &self,
        _: tonic::Request<Nothing>,
    ) -> Result<Response<MemberInfo>, tonic::Status> {
        let (agent, saved) = self.member()?;
        let address = agent.report.borrow().address.clone();
        let known = directory::addresses(&saved, (&agent.id, &address));
        let located = |entry: &v1::Entry| {
            Some(v1::Entry { address: known.get(&*entry.id)?.to_string(), ..entry.clone() })
        };
        let curators = directory::curators(&saved).iter().filter_map(located).collect();
        Ok(Response::new(MemberInfo {
            id: agent.id.clone(),
            authority: saved.authority.clone(),
            curators,
            address,
        }))
    }

    async fn put_snapshot(
        &self,
        request: tonic::Request<v1::SnapshotPiece>,
    ) -> Result<Response<Nothing>, tonic::Status> {
        answer(
            restore::put_snapshot(&*self.agent()?, self.0.host.path(ETCD_FOLDER), request.into_inner()).await,
        )
    }

    async fn restore(
        &self,
        request: tonic::Request<v1::RestoreOrder>,
    ) -> Result<Response<Nothing>, tonic::Status> {
        answer(restore::restore(&*self.agent()?, self.0.host.path(ETCD_FOLDER), request.into_inner()).await)
    }

    async fn rejoin(
        &self,
        request: tonic::Request<v1::RejoinOrder>,
    ) -> Result<Response<Nothing>, tonic::Status> {
        answer(restore::rejoin(&*self.agent()?, request.into_inner()).await)
    }

    async fn locate(&self, request: tonic::Request<Directory>) -> Result<Response<Nothing>, tonic::Status> {
        let saved = self.member()?.0.save(|saved| directory::locate(saved, &request.get_ref().entries)).await;
        saved
            .map(|()| Response::new(Nothing {}))
            .map_err(|error| tonic::Status::unavailable(format!("{error:#}")))
    }
}
