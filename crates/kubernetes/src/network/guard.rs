//! Keeps the rules of this node's pods in the kernel: their network policies and host ports.
//!
//! It fails closed. A pod that it does not know yet gets no traffic, and while the API is away the last rules stay.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;

use anyhow::Result;
use ashlar_daemon::task;
use serde_json::Value;
use tokio::sync::watch;

use super::host_ports::{self, Mapping};
use super::policy::{self, Cluster, Labels, Pod, Policy, Rules};
use super::{LEASES, NFT, Plan, nft, removal};
use crate::client::{Client, Listed, Mirror, text};
use crate::pods::TASKS;
use crate::{COMMAND_LIMIT, balancer, command, read_json};

pub const TABLE: &str = "ip ashlar-pods";

#[derive(Clone, Default)]
struct Mirrors {
    pods: Mirror<Pod>,
    namespaces: Mirror<Labels>,
    policies: Mirror<Policy>,
}

type Seen<T> = watch::Receiver<Option<Listed<T>>>;
type AllSeen = (Seen<Pod>, Seen<Labels>, Seen<Policy>);

async fn follow_api(mirrors: Mirrors) -> Result<()> {
    let client = Client::local(balancer::PORT).await?;
    match tokio::try_join!(
        client.follow("/api/v1/pods", Pod::of, &mirrors.pods),
        client.follow("/api/v1/namespaces", policy::labels_of, &mirrors.namespaces),
        client.follow("/apis/networking.k8s.io/v1/networkpolicies", Policy::of, &mirrors.policies),
    )? {}
}

/// The uid of the pod whose sandbox holds a lease.
fn holder(lease: &Path) -> Option<String> {
    let sandbox = fs::read_to_string(lease).ok()?.lines().next()?.to_owned();
    let config: Value = read_json(&format!("{TASKS}/{sandbox}/config.json")).ok()?;
    Some(text(&config, "/annotations/io.kubernetes.cri.sandbox-uid").into())
}

/// Each pod's address, with its lease's inode and its uid. The API would tell of it only once the pod has started.
type Leases = BTreeMap<Ipv4Addr, (u64, String)>;

fn leases(known: &Leases) -> Leases {
    let lease = |file: fs::DirEntry| {
        let address = file.file_name().to_str()?.parse().ok()?;
        let same = known.get(&address).filter(|(inode, _)| *inode == file.ino()).cloned();
        Some((address, same.or_else(|| Some((file.ino(), holder(&file.path())?)))?))
    };
    fs::read_dir(LEASES).into_iter().flatten().flatten().filter_map(lease).collect()
}

pub fn table(plan: &Plan, rules: &Rules, ports: &[Mapping]) -> String {
    format!("{}table {TABLE} {{\n{}{}}}\n", removal(TABLE), rules.render(plan), host_ports::render(ports))
}

#[derive(Default)]
pub struct Guard {
    seen: Option<AllSeen>,
    leases: Leases,
    /// None until it has loaded any.
    loaded: Option<String>,
    ports: Vec<Mapping>,
}

impl Guard {
    /// None until the API has been heard.
    fn wanted(&mut self, plan: &Plan) -> Option<(Rules, Vec<Mapping>)> {
        let (pods, namespaces, policies) = self.seen.as_mut()?;
        let (pods, namespaces, policies) =
            (pods.borrow_and_update(), namespaces.borrow_and_update(), policies.borrow_and_update());
        let local = self.leases.iter().map(|(address, (_, uid))| (*address, uid.as_str()));
        let cluster = Cluster::new(pods.as_ref()?, namespaces.as_ref()?, plan.subnet, local);
        Some((cluster.rules(policies.as_ref()?), host_ports::of(cluster.local())))
    }

    async fn load(&mut self, plan: &Plan, is_repair: bool) -> Result<()> {
        let Some((rules, ports)) = self.wanted(plan) else { return Ok(()) };
        let text = table(plan, &rules, &ports);
        if is_repair || self.loaded.as_ref() != Some(&text) {
            nft(&text).await?;
            host_ports::end_old_flows(&self.ports, &ports).await;
            (self.loaded, self.ports) = (Some(text), ports);
        }
        Ok(())
    }

    /// Loads the rules if they have changed.
    pub async fn follow(&mut self, plan: &Plan) -> Result<()> {
        let Some((pods, namespaces, policies)) = self.seen.as_ref().filter(|_| plan.guards_pods) else {
            return Ok(());
        };
        let has_news = pods.has_changed()? || namespaces.has_changed()? || policies.has_changed()?;
        let now = leases(&self.leases);
        if has_news | (std::mem::replace(&mut self.leases, now) != self.leases) {
            self.load(plan, false).await?;
        }
        Ok(())
    }

    /// Loads them whether or not they have.
    pub async fn repair(&mut self, plan: &Plan) -> Result<()> {
        if !plan.guards_pods {
            if self.loaded.as_deref() != Some("") {
                nft(&removal(TABLE)).await?;
                self.loaded = Some(String::new());
            }
            return Ok(());
        }
        self.seen.get_or_insert_with(|| {
            let mirrors = Mirrors::default();
            task::supervise("policies", mirrors.clone(), follow_api);
            (mirrors.pods.subscribe(), mirrors.namespaces.subscribe(), mirrors.policies.subscribe())
        });
        // Those of an earlier run of this service are better than none.
        if self.loaded.as_ref().is_none_or(String::is_empty)
            && command(&[NFT, &format!("list table {TABLE}")], "", COMMAND_LIMIT).await.is_err()
        {
            nft(&table(plan, &Rules::default(), &[])).await?;
        }
        self.leases = leases(&self.leases);
        self.load(plan, true).await
    }
}
