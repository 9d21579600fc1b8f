//! Finds a project's cluster, and keeps a call going until some curator answers it.
//!
//! The cluster's authority is learned once, from a node whose key the operator trusts, and remembered with the
//! curators' addresses. From then on only a curator that the authority certified is spoken to.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use ashlar_api::authority::curator_at;
use ashlar_api::identity::Identity;
use ashlar_api::tonic::transport::Channel;
use ashlar_api::tonic::{Code, Response, Status};
use ashlar_api::v1::cluster_client::ClusterClient;
use ashlar_api::v1::member_client::MemberClient;
use ashlar_api::v1::node_change::Change as Wish;
use ashlar_api::v1::{Directory, Entry, MemberInfo, NodeChange, NodeEntry, Nothing};
use ashlar_api::{Fingerprint, client};
use ashlar_formats::cluster::{CURATOR_PORT, begins_id};
use ashlar_formats::image::API_PORT;
use ashlar_formats::signed::PublicKey;
use ashlar_formats::text::{counted, printable};
use futures_util::future::select_ok;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep, timeout};

use crate::commands::Context;
use crate::commands::node::session::{Session, Target, Trust, is_from_node, promptly};
use crate::commands::node::terminal::{IfThere, write_private};
use crate::vm::host::xdg_folder;
use crate::vm::store;

const FORMAT: u32 = 1;
/// Long enough to outlast an election.
const PATIENCE: Duration = Duration::from_secs(45);
const LARGEST_REPLY: usize = 256 << 20;

pub type Client = ClusterClient<Channel>;

#[derive(Default, clap::Args)]
pub struct Reach {
    /// Any node of the cluster, by address or VM name. It is needed once; the cluster is then remembered
    #[arg(long, global = true, value_name = "NODE")]
    pub via: Option<String>,
    #[command(flatten)]
    pub trust: Trust,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Known {
    format: u32,
    authority: PublicKey,
    /// Node ids and addresses.
    curators: Vec<(String, String)>,
    /// It was named by one of our VMs. Its addresses then mean nothing on the host's network.
    #[serde(default)]
    of_vms: bool,
}

/// One for each project folder.
fn known_file(context: &Context) -> Result<PathBuf> {
    let project =
        context.dir.canonicalize().with_context(|| format!("cannot open {}", context.dir.display()))?;
    let name = hex::encode(&Sha256::digest(project.as_os_str().as_encoded_bytes())[..8]);
    Ok(xdg_folder("XDG_STATE_HOME", ".local/state")?.join("clusters").join(name).with_extension("json"))
}

pub fn forget(context: &Context) -> Result<()> {
    match fs::remove_file(known_file(context)?) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

async fn membership(
    context: &Context,
    node: &str,
    trust: &Trust,
) -> Result<(MemberClient<Channel>, MemberInfo)> {
    let session = Session::at_address(context, &Target { node: node.into(), trust: trust.clone() }).await?;
    let mut member = MemberClient::new(
        client::channel(session.address, Some(&session.identity), &session.key.fingerprint).await?,
    );
    let info =
        promptly(member.get_membership(Nothing {})).await.with_context(|| format!("cannot use {node}"))?;
    Ok((member, info))
}

pub struct Cluster {
    file: PathBuf,
    known: Known,
    identity: Identity,
    client: Option<Client>,
    /// The curator that last answered.
    answered: Option<(String, String)>,
}

impl Cluster {
    pub async fn open(context: &Context, reach: &Reach) -> Result<Self> {
        let file = known_file(context)?;
        let known = match (&reach.via, fs::read(&file)) {
            (Some(node), _) => Known::from(membership(context, node, &reach.trust).await?.1, node)?,
            (None, Ok(bytes)) => serde_json::from_slice(&bytes)
                .with_context(|| format!("{} is damaged; give --via again", file.display()))?,
            (None, Err(_)) => bail!(
                "this project's cluster is not known here; name one of its nodes with --via, or make one with `ashlar cluster up`"
            ),
        };
        let cluster =
            Self { file, known, identity: reach.trust.identity(&context.dir)?, client: None, answered: None };
        if reach.via.is_some() {
            cluster.remember()?;
        }
        Ok(cluster)
    }

    pub fn authority(&self) -> PublicKey {
        self.known.authority
    }

    /// How to reach a port of a node: through its VM if it is one of ours, or else at its address.
    pub fn route(&self, id: &str, address: &str, port: u16) -> Result<SocketAddr> {
        self.known.route(id, address, port)
    }

    fn remember(&self) -> Result<()> {
        self.file.parent().map_or(Ok(()), fs::create_dir_all)?;
        write_private(&self.file, &serde_json::to_vec_pretty(&self.known)?, IfThere::Replace)
    }

    /// The first curator to show that it has a quorum.
    async fn connect(&mut self) -> Result<Client> {
        ensure!(!self.known.curators.is_empty(), "no curator is known; name a node with --via");
        let attempt = async |(id, address): &(String, String)| {
            let channel =
                curator_at(self.route(id, address, CURATOR_PORT)?, &self.identity, self.known.authority)
                    .await;
            let mut client = Client::new(channel.with_context(|| format!("{id} at {address}"))?)
                .max_decoding_message_size(LARGEST_REPLY);
            // A refusal is an answer, and the call itself will get it too.
            match client.get_settings(Nothing {}).await {
                Err(status) if may_pass(&status) => bail!("{id}: {}", printable(status.message())),
                _ => Ok((client, (id.clone(), address.clone()))),
            }
        };
        let first = select_ok(self.known.curators.iter().map(|curator| Box::pin(attempt(curator))));
        let (client, curator) = timeout(PATIENCE, first).await.map_err(|_| anyhow!("none answers"))??.0;
        self.answered = Some(curator);
        Ok(client)
    }

    /// Every call may be made twice, so one that is cut off is simply made again.
    pub async fn call<T>(&mut self, call: impl AsyncFn(Client) -> Result<Response<T>, Status>) -> Result<T> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let client = match self.client.take() {
                Some(client) => Ok(client),
                None => self.connect().await,
            };
            let cause = match client {
                Err(error) => error,
                Ok(client) => match timeout(PATIENCE, call(client.clone())).await {
                    Ok(Ok(answer)) => {
                        self.client = Some(client);
                        return Ok(answer.into_inner());
                    }
                    Ok(Err(status)) if !may_pass(&status) => bail!("{}", printable(status.message())),
                    Ok(Err(status)) => anyhow!("{}", printable(status.message())),
                    Err(_) => anyhow!("it did not answer"),
                },
            };
            let cure = "start more than half of the consensus members; if their addresses have changed, see `ashlar cluster locate`";
            ensure!(Instant::now() < deadline, "no curator is serving ({cause:#}); {cure}");
            sleep(Duration::from_millis(300)).await;
        }
    }

    /// Also brings the remembered curators up to date.
    pub async fn nodes(&mut self) -> Result<Vec<NodeEntry>> {
        let nodes = self.call(async |mut client| client.list_nodes(Nothing {}).await).await?.nodes;
        let seated = nodes.iter().flat_map(|node| &node.record).filter(|node| node.seat.is_some());
        let mut curators: Vec<_> = seated
            .filter_map(|node| Some((node.id.clone(), node.report.as_ref()?.address.clone())))
            .collect();
        // Just after a move, the records still have the old addresses.
        curators.extend(self.answered.clone().filter(|answered| !curators.contains(answered)));
        if curators != self.known.curators {
            self.known.curators = curators;
            self.remember()?;
        }
        Ok(nodes)
    }

    pub async fn node(&mut self, name: &str) -> Result<NodeEntry> {
        let name = store::node_in(name.trim()).unwrap_or_else(|| name.trim().to_ascii_lowercase());
        let fits = |node: &NodeEntry| {
            node.record.as_ref().is_some_and(|node| match begins_id(&name) {
                true => node.id.starts_with(&name),
                false => {
                    node.report.as_ref().is_some_and(|report| report.hostname.eq_ignore_ascii_case(&name))
                }
            })
        };
        let mut found: Vec<_> = self.nodes().await?.into_iter().filter(fits).collect();
        ensure!(found.len() < 2, "{name:?} could be any of {} nodes; give the whole id", found.len());
        found.pop().with_context(|| format!("there is no node {name:?}; see `ashlar cluster nodes`"))
    }

    pub async fn change(&mut self, name: &str, wish: Wish) -> Result<String> {
        let change =
            NodeChange { node: self.node(name).await?.record.unwrap_or_default().id, change: Some(wish) };
        Ok(self.call(async |mut client| client.change_node(change.clone()).await).await?.message)
    }
}

fn may_pass(status: &Status) -> bool {
    !is_from_node(status) || matches!(status.code(), Code::Unavailable | Code::Aborted | Code::Cancelled)
}

impl Known {
    fn from(info: MemberInfo, via: &str) -> Result<Self> {
        let authority = PublicKey(info.authority[..].try_into().context("the node's answer is malformed")?);
        Ok(Self {
            format: FORMAT,
            authority,
            curators: info.curators.into_iter().map(|entry| (entry.id, entry.address)).collect(),
            of_vms: store::node_in(via.trim()).is_some(),
        })
    }

    fn route(&self, id: &str, address: &str, port: u16) -> Result<SocketAddr> {
        if let Some(vm) = store::with_node(id)? {
            return vm.reach(port);
        }
        ensure!(
            !self.of_vms,
            "{id} is in none of your VMs that has booted; if it is a real machine, give --via with a node's address"
        );
        Ok((address.parse::<IpAddr>().with_context(|| format!("{id} has no address yet"))?, port).into())
    }
}

/// For `ashlar node --node ID`: where the node's API is, and its key, on the cluster's word.
pub async fn find_node(context: &Context, trust: &Trust, id: &str) -> Result<(SocketAddr, Fingerprint)> {
    let mut cluster = Cluster::open(context, &Reach { via: None, trust: trust.clone() }).await?;
    let node = cluster.node(id).await?.record.unwrap_or_default();
    let key = PublicKey(node.key[..].try_into().context("the curator's answer is malformed")?);
    Ok((cluster.route(&node.id, &node.report.unwrap_or_default().address, API_PORT)?, key.into()))
}

/// Asks each node who and where it is, and tells all of them.
pub async fn locate(context: &Context, reach: &Reach, addresses: &[String]) -> Result<String> {
    let mut nodes = Vec::new();
    for address in addresses {
        nodes.push(membership(context, address, &reach.trust).await?);
    }
    ensure!(
        nodes.iter().all(|(_, info)| info.authority == nodes[0].1.authority),
        "these nodes are not all in one cluster"
    );
    let entries = nodes.iter().map(|(_, info)| Entry {
        id: info.id.clone(),
        address: info.address.clone(),
        ..Entry::default()
    });
    let directory = Directory { entries: entries.collect(), digest: Vec::new() };
    for (member, _) in &mut nodes {
        promptly(member.locate(directory.clone())).await?;
    }
    Cluster::open(context, &Reach { via: addresses.first().cloned(), trust: reach.trust.clone() }).await?;
    Ok(format!("told {} where the others are", counted(nodes.len(), "node")))
}

pub async fn is_member(context: &Context, node: &str) -> bool {
    membership(context, node, &Trust::default()).await.is_ok()
}

#[test]
fn a_vm_that_is_gone_is_not_looked_for_on_the_hosts_network() {
    let known =
        |of_vms| Known { format: FORMAT, authority: PublicKey([0; 32]), curators: Vec::new(), of_vms };
    assert_eq!(known(false).route("node-0", "192.0.2.7", 81).unwrap().to_string(), "192.0.2.7:81");
    assert!(
        known(true).route("node-0", "10.0.2.15", 81).unwrap_err().to_string().contains("none of your VMs")
    );
}
